#pragma once

#include "core/memory.h"
#include "core/reduce.h"

namespace kiln {

/// A row's softmax is exp(x - top) / total.
struct Normalizer {
  Value top, total;
};
struct Moments {
  Value mean, variance;
  Value other_mean, covariance;  ///< If there is another chunk.
};

/// A few rows of a tensor, where a row is all of one axis, of any length. A row that fits is held
/// in the registers of a block or a cluster and read once; a longer one is streamed in chunks, once
/// for each pass. So code says what it does to a chunk, as a function:
///
///   for_rows(x, -1, [&](Rows& rows) {
///     auto v = [&] { return cast(rows.load(x), f32); };
///     Value total = rows.sum(v);
///     rows.store(y, [&] { return v() / total; });
///   });
///
/// A chunk is a [rows, columns] tile, and a result for each row is [rows, 1].
class KILN_API Rows {
 public:
  using Chunk = std::function<Value()>;
  struct State;
  explicit Rows(State& state) : state_(state) {}

  /// The current chunk of a tensor that has the rows' shape, or that has one axis, as long as a
  /// row.
  Tensor chunk(const Tensor& tensor, Location where = Location::current()) const;
  /// These rows' elements, as [rows, 1], of a tensor that has one element for each row.
  Tensor each(const Tensor& tensor, Location where = Location::current()) const;
  /// Loads those elements, without holding up the loads that follow.
  Value load_each(const Tensor& tensor, Location where = Location::current()) const;
  /// The current chunk's indices in the row, as [1, columns]. Some may be outside it.
  Value columns(Location where = Location::current()) const;
  /// Which of the current chunk's columns are inside the row.
  Value inside(Location where = Location::current()) const;
  /// How many of them are.
  Value count(Location where = Location::current()) const;
  /// One element of each row, at the [rows, 1] `column`; 0 where that is outside the row.
  Value pick(const Tensor& tensor, const Operand& column) const;

  /// Loads the current chunk; repeated loads are free.
  /// An integer type takes the nearest padding that it has.
  Value load(const Tensor& tensor, double padding = 0, Location where = Location::current());
  /// Like `load`, with fewer accesses, for a tensor whose rows repeat each element `times` times.
  Value load_repeated(const Tensor& tensor, int64_t times, Location where = Location::current());
  /// A pass over the row that stores chunks, cast to the tensor's type.
  void store(const Tensor& tensor, const Chunk& chunk, Location where = Location::current());
  /// One pass that stores a chunk of each tensor.
  void store(const std::vector<Tensor>& tensors, const std::function<Values()>& chunks,
             Location where = Location::current());
  /// Stores one value for each row, cast to the tensor's type.
  void store_each(const Tensor& tensor, const Operand& value);
  /// A pass that stores the row's running sums, added up in `accumulator`.
  void store_cumsum(const Tensor& tensor, DType accumulator, const Chunk& chunk,
                    Location where = Location::current());
  /// In `store` or `for_chunks`, adds to number `which` of the options' `column_sums`.
  void add_to_columns(int which, const Operand& value);
  /// Any other pass over the row, in any order.
  void for_chunks(const std::function<void()>& body, Location where = Location::current());

  // Passes that reduce the row. Columns outside it count, so pad them or mask them with `inside`.
  // A chunk that is already reduced to [rows, 1] is merged with the others, which takes one pass
  // where a maximum and then a sum would take two.
  Values reduce(const std::function<Values()>& chunks, const Values& identity,
                const Combiner& combine, Location where = Location::current());
  Value sum(const Chunk& chunk, Location where = Location::current());
  /// Several sums in one pass.
  Values sums(const std::function<Values()>& chunks, Location where = Location::current());
  Value max(const Chunk& chunk, Location where = Location::current());
  /// In one pass. Pad the chunks with -infinity.
  Normalizer normalizer(const Chunk& chunk, MathOptions math = {},
                        Location where = Location::current());
  /// That and `sums`, in one pass.
  std::pair<Normalizer, Values> normalizer_and_sums(const Chunk& chunk, MathOptions math,
                                                    const std::function<Values()>& terms,
                                                    Location where = Location::current());
  /// In one pass, which a mean far from zero does not upset. Pad the chunks with 0.
  Moments moments(const Chunk& chunk, const Chunk& other = {},
                  Location where = Location::current());

 private:
  State& state_;
};

enum class Passes : uint8_t { several, one_reduction, one_scan };

struct RowsOptions {
  /// How many elements of a chunk a thread holds. Lower it when several chunks are live at once.
  int elements_per_thread = 0;
  /// Code with one pass gains nothing from holding a long row.
  Passes passes = Passes::several;
  /// Tensors as long as a row that the body loads. Naming them speeds up unaligned rows.
  std::vector<Tensor> per_column;
  /// Tensors as long as a row that receive a sum over all rows, as a weight's gradient is. A
  /// matrix receives a sum for each of as many equal runs of rows, along the last axis, as it has.
  /// Streamed rows then run the body in two launches, so it must write through `Rows` alone.
  std::vector<Tensor> column_sums;
  /// Tensors of the rows' shape that the body loads, padded with 0. With `column_sums`, a block
  /// goes round many rows, and fetches the next of these while it works on one.
  std::vector<Tensor> inputs;
};

/// Launches `body` over the rows along `axis` of `x`, with tiling chosen from their length.
KILN_API void for_rows(const Tensor& x, int axis, const std::function<void(Rows&)>& body,
                       RowsOptions options = {}, Location where = Location::current());

}  // namespace kiln
