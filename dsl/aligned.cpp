#include "dsl/aligned.h"

#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/memory.h"
#include "dsl/tiling.h"

namespace kiln {

Tensor aligned_workspace(Values shape, DType type, Location where) {
  require({!shape.empty(), where}, "an aligned workspace needs an axis");
  const int run = 16 / size_of(type), line = 128 / size_of(type);
  const Value length = shape.back();
  if (choose(length % run == 0)) {
    shape.back() = length / run * run;  // The same number, but known to be a multiple.
    return workspace(shape, type, {}, where);
  }
  // Long rows are fetched faster if they start on L2's lines.
  shape.back() = choose(length > 4 * line) ? cdiv(length, line) * line : cdiv(length, run) * run;
  return workspace(shape, type, {}, where).slice(-1, 0, length);
}

Tensor aligned(const Tensor& matrix, Location where) {
  require({matrix.rank() >= 2, where}, "aligned needs a matrix, or a batch of them");
  if (suits_async_copies(matrix)) return matrix;
  if (matrix.is_contiguous(-2) && !matrix.is_contiguous(-1))
    return aligned(matrix.transpose(), where).transpose();
  const Tensor result = aligned_workspace(matrix.shape(), matrix.dtype(), where);
  const int last = matrix.rank() - 1;
  const Tensor from = matrix.merge_axes(0, last), to = result.merge_axes(0, last);
  const Shape tile{16, 512 / size_of(matrix.dtype())};
  const Value across = cdiv(from.dim(1), tile[1]);
  const auto body = [&] {
    const Values index{block() / across, block() % across};
    store(to.tile(tile, index), {load(from.tile(tile, index), {}, where), where});
  };
  launch({.grid = cdiv(from.dim(0), tile[0]) * across, .warps = 8}, body, where);
  return result;
}

}  // namespace kiln
