#include "kiln/dsl/prefetch.h"

#include "kiln/dsl/host.h"
#include "kiln/dsl/math.h"
#include "kiln/dsl/threads.h"
#include "kiln/dsl/trace/view.h"

namespace kiln {

using namespace detail;

void prefetch(const Tensor& tile, Location where) {
  Trace& trace = Trace::in_launch(where, "prefetch");
  const Shape shape = tile_shape(tile, "prefetch");
  if (!tile.state().is_global() || shape.size() != 2)
    reject("prefetch needs a tile with two axes, in global memory");
  const int64_t bytes = shape[0] * shape[1] * size_of(tile.dtype());
  if (!target().tma || !tile.is_contiguous(1) || tile.state().axes[0].space || bytes % 16 != 0)
    return;
  const Value address = address_of(tile);
  const Value is_run = tile.stride(0) == shape[1] && (address & 15) == 0;
  for (auto _ : when(is_run && valid(tile[0][0]) && valid(tile[shape[0] - 1][shape[1] - 1]))) {
    const std::string text = fmt::format("cp.async.bulk.prefetch.L2.global [$0], {};", bytes);
    trace.emit<ir::PtxOp>(mlir::TypeRange(), text, trace.get(address))
        ->setAttr("once", trace.builder.getUnitAttr());
  }
}

}  // namespace kiln
