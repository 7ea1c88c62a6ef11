// For each tap, the weight's gradient is a product whose inner axis is the places of the window.
// That axis is long and the result small, so blocks share it out, and a second launch adds their
// parts in a fixed order.

#include "dsl/launch_early.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm/product.h"

namespace kiln::kernels::detail {
namespace {

/// Gives f32[parts, output channels, taps, inputs of `count` groups].
Tensor multiply_in_parts(const Convolution& c, int count) {
  const Tensor x = in_aligned_rows(c.x), grad = in_aligned_rows(c.y.flatten(0, -2));
  const int groups = c.groups / count;
  const int64_t inputs = c.inputs() * count, outputs = specialize(c.outputs()) * count;
  const bool is_narrow = x.dtype() == f32;
  const int64_t m = outputs <= 64 || is_narrow ? 64 : 128, k = is_narrow ? 16 : 64;
  const int64_t n = inputs <= 32 ? 32 : inputs <= 64 || is_narrow ? 64 : 128;
  const int64_t rows = cdiv(outputs, m), columns = cdiv(inputs, n),
                blocks = rows * columns * c.taps() * groups;
  const Value steps = cdiv(c.places(), k),
              parts = clamp(resident_blocks() / blocks, 1, maximum(steps / 8, 1));
  const Tensor result = workspace({parts, groups, outputs, c.taps(), inputs}, f32);
  launch_early({.grid = {blocks, parts}, .warps = static_cast<int>(m / 16)}, [&] {
    Value rest = block();
    const Phase::Tap tap = Phase(c.axes, 0).tap(take_digit(rest, c.taps()));
    const Value j = take_digit(rest, columns), i = take_digit(rest, rows), group = rest;
    Var acc = zeros({m, n}, f32);
    for (Value step : range(block(1), steps, parts))
      acc = mma(
          transpose(load(grad.window({k, m}, {step * k, group * outputs + i * m}))),
          load(Patches(x, c.slides(), k, step * k).tile(tap.offsets, n, group * inputs + j * n)),
          acc);
    store(result[block(1)][group].select(1, tap.number).tile({m, n}, {i, j}), acc,
          {.allow_tma = false});
  });
  return result.flatten(1, 2);
}

/// Of the `count` groups whose inputs a part has, an output takes only its own.
void add_parts(const Convolution& c, const Tensor& parts, int count) {
  const Tensor result = c.weight.flatten();
  const int64_t inputs = c.inputs();
  // A small result has many parts, and needs more blocks than its elements would fill.
  const Shape tile = choose(result.dim(0) < 256 * target().sms) ? Shape{32, 32} : Shape{4, 256};
  launch_early({.grid = cdiv(result.dim(0), tile[1]), .warps = 8, .stages = 1}, [&] {
    Value rest = block() * tile[1] + iota(tile, 1);
    const Value input = take_digit(rest, inputs), tap = take_digit(rest, c.taps()), channel = rest;
    const Value column = channel / c.outputs() % count * inputs + input;
    Var total = zeros(tile, f32);
    for (Value first : range(0, parts.dim(0), tile[0]))
      total += gather(parts, {first + iota(tile, 0), channel, tap, column});
    store(result.tile({tile[1]}, {block()}), cast(sum(total, 0), result.dtype()));
  });
}

}  // namespace

void find_weight_gradient(const Convolution& given) {
  if (suits_depthwise(given)) return add_parts(given, depthwise_gradient_parts(given), 1);
  const Convolution c = with_taps_as_channels(given);
  const int count = groups_in_a_tile(c);
  add_parts(c, multiply_in_parts(c, count), count);
}

}  // namespace kiln::kernels::detail
