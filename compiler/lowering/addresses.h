#pragma once

#include <map>

#include "compiler/analysis/storage.h"
#include "compiler/lowering/lowering.h"

namespace kiln::ir {

/// An address as a register and an immediate, so that neighbouring accesses share the register.
struct Place {
  Value base;
  int64_t offset = 0;
};

/// Where the elements of a window are that lie at constant offsets from `first`. It remembers what
/// it has emitted, so an instance is used in one block only.
class Addresses {
 public:
  Addresses(Lowering& at, const Access& access, ArrayRef<Value> first);

  Place place(ArrayRef<int64_t> offset);
  /// Whether the element is inside the edges and the mask. Null if it always is. One axis of the
  /// tensor can be left out.
  Value inside(ArrayRef<int64_t> offset, int except = -1);
  /// Whether the element `distance` from that one along the tile's `axis` is inside the edges.
  Value inside_along(int axis, ArrayRef<int64_t> offset, Value distance);
  /// ".global", ".shared" or ".shared::cluster".
  std::string space() const;

 private:
  /// On an axis of the tensor, the part of a coordinate that is constant, and the part from
  /// indices.
  int64_t constant_part(int root_axis, ArrayRef<int64_t> offset) const;
  Value index_part(int root_axis, ArrayRef<int64_t> offset) const;
  Value in_bounds(int root_axis, Value coordinate);
  Place global_place(ArrayRef<int64_t> offset);
  Place shared_place(ArrayRef<int64_t> offset);

  Lowering& at_;
  Access access_;
  SmallVector<Value> first_;  // The thread's part of each of the tensor's coordinates.
  Value start_;
  std::map<Point, Value> bases_, bounds_;
  std::map<Point, std::pair<int64_t, Value>> last_rows_;
};

/// The byte offset of a coordinate on one axis of a shared tensor, before the swizzle.
Value storage_offset(Emitter& at, const Storage& storage, int axis, Value coordinate, int bytes);
/// The address of a shared window's origin as TMA and wgmma take it: before the swizzle.
Value unswizzled_address(Lowering& at, const Access& access);

struct MemoryOptions {
  Value predicate;
  Value policy;  ///< For `.L2::cache_hint`.
};

/// One load of `count` neighbours, as packed registers. Where the predicate fails, each is
/// `padding`.
Registers load_words(Emitter& at, const std::string& opcode, Place place, Value padding,
                     int64_t count, const MemoryOptions& options = {});
void store_elements(Emitter& at, const std::string& opcode, Place place, ValueRange elements,
                    const MemoryOptions& options = {});

/// Calls `visit` with the offset of each run of a thread's elements along `axis`, and its
/// registers.
void for_each_run(const Distribution& tile, int axis, int64_t run,
                  function_ref<void(const Point& offset, ArrayRef<int64_t> registers)> visit);

}  // namespace kiln::ir
