#include "kernels/experts/groups.h"

#include "dsl/launch_early.h"
#include "kernels/common.h"

namespace kiln::kernels {

Groups Groups::checked(const Tensor& a, const Value& count, const Tensor& ends) {
  require(a.rank() == 2 || a.rank() == 3, "a must be [M,K], or in masked groups, [groups,M,K]");
  require_shape(ends, {count}, "ends must have one element for each group");
  require(ends.dtype() == i32 || ends.dtype() == i64, "ends must be i32 or i64");
  if (a.rank() == 2) {
    launch_early({.warps = 8}, [&] { check_offsets(ends, "ends", a.dim(0)); });
    return {ends, a.dim(0)};
  }
  require(a.dim(0) == count, "a must have a matrix for each group");
  launch_early({.grid = cdiv(count, 256), .warps = 8}, [&] {
    const Tensor own = ends.tile({256}, {block()});
    const Value used = load(own);
    check(used >= 0 && used <= a.dim(1), "ends[{}] is {}, but must be from 0 to {}",
          {coords(own, 0), used, a.dim(1)});
  });
  Groups groups(ends, count * a.dim(1));
  groups.room_ = a.dim(1);
  return groups;
}

Tensor Groups::as_matrix(const Tensor& x) const {
  require(x.rank() == (is_masked() ? 3 : 2), "a's scales must have as many axes as a");
  if (!is_masked()) return x;
  require(x.dim(0) == ends_.dim(0) && x.dim(1) == room_,
          "a's scales must have a row for each of a's");
  return x.flatten(0, 1);
}

Tensor Groups::output(const Value& columns, DType type) const {
  return as_matrix(kiln::output(
      is_masked() ? Values{ends_.dim(0), room_, columns} : Values{rows_, columns}, type));
}

// Unused rows count as groups too: one after the last, or if masked, one after each.
void Groups::for_tiles(const Tiling& t, const Value& width,
                       const std::function<void(const GroupTile&)>& body) const {
  const Value columns = cdiv(width, t.n), count = is_masked() ? 2 * ends_.dim(0) : ends_.dim(0) + 1;
  launch_blocks(t, cdiv(rows_, t.m) + count * t.cluster, columns, [&] {
    const Value clusters = block_count() / t.cluster;
    Var begin = 0, next = block() / t.cluster;
    for (Value i : range(count)) {
      const Value group = is_masked() ? i / 2 : i,
                  is_real = is_masked() ? i % 2 == 0 : i + 1 < count;
      const Value given = cast(load(ends_[group]), index_type());
      const Value end =
          is_masked() ? group * room_ + where(is_real, given, room_) : where(is_real, given, rows_);
      const Value rows = cdiv(end - begin, t.m * t.cluster);
      for (Value number : range(next, rows * columns, clusters)) {
        independent_trips();
        const auto [row, column] = banded_tile(number, rows, columns, 16 / t.cluster);
        body({group, is_real, begin + (row * t.cluster + cluster_rank()) * t.m, end, column});
        next += clusters;
      }
      next -= rows * columns;
      begin = end;
    }
  });
}

void Groups::fill(const Tiling& t, const Tensor& c,
                  const std::function<Value(const GroupTile&)>& product) const {
  for_tiles(t, c.dim(1), [&](const GroupTile& tile) {
    store(tile.in(c, {t.m, t.n}), cast(product(tile), c.dtype()));
  });
}

}  // namespace kiln::kernels
