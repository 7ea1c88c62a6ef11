#pragma once

#include "compiler/analysis/access.h"
#include "compiler/ir/distribution.h"

// Where a shared tensor's elements are. Each axis's coordinate is written in the mixed radix of
// that axis's digits, and here a digit's step is its stride in elements. A 128x128 bf16 tile as TMA
// and wgmma want it is two boxes of 128 rows by 128 bytes:
//
//   (128,(64,2)):(64,(1,8192)), swizzle 128
//
// The swizzle then acts on the byte offset a, as a ^ ((a >> 3) & (width - 16)).
namespace kiln::ir {

class Storage {
 public:
  Storage(StorageAttr storage, int element_bytes);
  explicit Storage(AllocOp alloc);

  int swizzle() const { return swizzle_; }
  Digits digits_on(int axis) const;
  /// The axis that has stride 1, or -1, and how many of its elements are neighbours.
  int inner_axis() const;
  int64_t inner_extent() const;
  /// In bytes, before the swizzle.
  int64_t offset(int axis, int64_t coordinate) const;
  int64_t swizzled(int64_t offset) const;
  /// Moving along `axis` by a multiple of this adds a fixed amount to any address, swizzle or not.
  int64_t period(int axis) const;
  int64_t bytes() const;
  int64_t alignment() const { return swizzle_ ? 8 * swizzle_ : 128; }

 private:
  ArrayRef<Digit> digits_;
  int swizzle_, element_bytes_;
};

/// How a role's threads load or store a window of shared memory.
struct SharedPlan {
  enum class Kind { vector, matrix, transposed_matrix };

  Kind kind = Kind::vector;
  int axis = -1;  ///< The tile's axis along which an instruction's elements, or a register's, lie.
  int64_t run = 1;  ///< How many there are.
};

SharedPlan plan_shared_access(const Access& access, const Distribution& tile,
                              const Storage& storage, bool matrices);
/// How many turns of the banks one warp needs for the whole access.
int64_t bank_cost(const Access& access, const Distribution& tile, const Storage& storage,
                  const SharedPlan& plan);

}  // namespace kiln::ir
