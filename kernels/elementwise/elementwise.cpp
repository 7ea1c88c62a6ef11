#include <algorithm>
#include <numeric>

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/map.h"

namespace kiln::kernels {
namespace {

Tensor unary(const Tensor& x, DType type, const std::function<Value(const Value&)>& function) {
  Tensor y = output(x.shape(), type, {.in_place = true});
  map_elements({x}, {y}, [&](const Values& v) { return Values{function(v[0])}; });
  return y;
}

Tensor copy_kernel(Tensor x) {
  return unary(x, x.dtype(), [](const Value& v) { return v; });
}

Tensor cast_kernel(Tensor x, DType type, bool saturating) {
  return unary(x, type, [=](const Value& v) { return saturating ? cast(v, type, saturate) : v; });
}

Tensor add_kernel(Tensor x, Tensor y) {
  const DType type = result_type(x, y);
  Tensor total = output(broadcast_shapes(x.shape(), y.shape()), type, {.in_place = true});
  map_elements({x, y}, {total}, [&](const Values& v) {
    const Value a = widen(cast(v[0], type)), b = widen(cast(v[1], type));
    return Values{type == boolean ? a || b : a + b};
  });
  return total;
}

/// x *= factor. A gradient that was found ahead of time is mostly scaled by 1, which costs nothing.
void rescale(Tensor x, Tensor factor) {
  require_float(x);
  require_shape(factor, {}, "factor must have no axes");
  constexpr int64_t tile = 2048;
  const Value tiles = cdiv(x.numel(), tile);
  launch({.grid = minimum(tiles, resident_blocks()), .warps = 4}, [&] {
    const Value scale = widen(load(factor));
    for (Value i : range(block(), where(scale == 1, 0, tiles), block_count())) {
      const Tensor own = x.flatten().tile({tile}, {i});
      store(own, cast(widen(load(own)) * scale, x.dtype()));
    }
  });
}

/// Element i is dropped by word i % 4 of Philox at counter i / 4, so the same seed on a gradient
/// is the backward pass. A default seed would give every call the same mask.
Tensor dropout(Tensor x, double p, Scalar<i64> seed) {
  require_float(x);
  require(p >= 0 && p <= 1, "p must be from 0 to 1");
  Tensor y = output(x.shape(), x.dtype(), {.in_place = true});
  constexpr int64_t tile = 2048;
  launch({.grid = cdiv(x.numel(), tile), .warps = 4}, [&] {
    const Value v = widen(load(x.flatten().tile({tile}, {block()})));
    const auto [a, b, c, d] = philox(seed, block() * (tile / 4) + arange(tile / 4));
    const Value bits = reshape(stack({a, b, c, d}, 1), {tile});
    const Value kept = bits >= cast(static_cast<int64_t>(std::min(p * 0x1p32, 0x1p32 - 1)), u32);
    const Value scale = where(kept, cast(p < 1 ? 1 / (1 - p) : 0, v.dtype()), 0);
    store(y.flatten().tile({tile}, {block()}), cast(v * scale, y.dtype()));
  });
  return y;
}

Tensor transpose_kernel(Tensor x, int axis0, int axis1) {
  if (x.rank() < 2) return copy_kernel(x);
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.at(checked_axis(x, axis0)), order.at(checked_axis(x, axis1)));
  const Tensor swapped = x.permute(order);
  Tensor y = output(swapped.shape(), x.dtype());
  map_elements({swapped}, {y}, [](const Values& v) { return v; });
  return y;
}

}  // namespace

void add_elementwise_kernels(std::vector<Kernel>& library) {
  library.push_back(define("add", add_kernel, {"x", "y"}));
  library.push_back(define("cast", cast_kernel, {"x", {"to", f32}, {"saturate", false}}));
  library.push_back(define("copy", copy_kernel, {"x"}));
  library.push_back(define("dropout", dropout, {"x", {"p", 0.5}, "seed"}));
  library.push_back(define("rescale", rescale, {"x", "factor"}));
  library.push_back(define("transpose", transpose_kernel, {"x", {"axis0", -2}, {"axis1", -1}}));
}

}  // namespace kiln::kernels
