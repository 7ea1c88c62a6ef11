#pragma once

#include "kernels/gemm/product.h"

namespace kiln::kernels {

/// A tile of the result, all of whose rows are one group's.
struct GroupTile {
  /// The steps of a loop that covers `depth`; none for rows that are in no group.
  Value steps(const Value& depth, int64_t step) const {
    return where(is_real, cdiv(depth, step), 0);
  }
  /// This tile of a matrix, which ends where its group does. TMA needs to see that `row` is not
  /// negative.
  Tensor in(const Tensor& matrix, const Shape& shape) const {
    return matrix.slice(0, 0, end).window(shape, {maximum(row, 0), column * shape[1]});
  }

  Value group, is_real;
  Value row, end;  ///< The tile's first row, and the end of its group's.
  Value column;    ///< In tiles.
};

/// Whether the mean group fits in the shortest tile.
inline bool has_small_groups(const Value& rows, const Value& groups) {
  return choose(cdiv(rows, 64) <= groups);
}

/// Rows in groups, whose sizes only the device knows. They are packed one after another, and `ends`
/// says where each ends; or they are masked: each has as much room, and `ends` says how much it
/// uses.
class Groups {
 public:
  /// Of packed rows, with `ends` that are known to be right.
  Groups(const Tensor& ends, const Value& rows) : ends_(ends), rows_(rows) {}
  /// Of a[M, K], or masked, of a[groups, M, K]. It launches a check of `ends`.
  static Groups checked(const Tensor& a, const Value& count, const Tensor& ends);

  bool is_masked() const { return room_.defined(); }
  const Tensor& ends() const { return ends_; }
  /// A tensor that has a row for each of a's, as a matrix.
  Tensor as_matrix(const Tensor& x) const;
  /// Declares the result, and gives it as a matrix.
  Tensor output(const Value& columns, DType type) const;
  Workload workload(const Value& n, const Value& k, DType input = bf16) const {
    return {.m = rows_, .n = n, .k = k, .input = input, .groups = ends_.dim(0)};
  }
  /// The matrices of small groups are mostly read once, and should not crowd L2.
  Cache weight_cache() const {
    return has_small_groups(rows_, ends_.dim(0)) ? Cache::streaming : Cache::standard;
  }

  /// Launches `body` on each tile of a result that is so wide, also for the rows of no group.
  void for_tiles(const Tiling& tiling, const Value& width,
                 const std::function<void(const GroupTile&)>& body) const;
  /// Fills the matrix `c` with the f32 tiles that `product` gives.
  void fill(const Tiling& tiling, const Tensor& c,
            const std::function<Value(const GroupTile&)>& product) const;

 private:
  Tensor ends_;
  Value rows_, room_;
};

/// For 16-bit operands.
Tilings group_tilings(const Workload& sizes);
/// Each group's rows of `a` times its matrix of b[groups, K, N].
void multiply_groups(const Groups& groups, const Tensor& a, const Tensor& b, const Tensor& c);
/// c[g] is a[M, K] times b[K, N] over group g's part of K, as a weight's gradient is.
void multiply_along_k(const Tensor& ends, const Tensor& a, const Tensor& b, const Tensor& c);

}  // namespace kiln::kernels
