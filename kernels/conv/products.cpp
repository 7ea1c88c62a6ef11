// Convolution as a product whose rows are the places of a sliding window, and whose inner axis is
// the taps and the channels (an implicit GEMM).

#include <algorithm>

#include "dsl/launch_early.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm.h"
#include "kernels/gemm/product.h"

namespace kiln::kernels::detail {
namespace {

int64_t chunk_of(const Convolution& c) {
  if (c.x.dtype() == f32 || c.inputs() <= 16) return 16;
  return c.inputs() <= 32 || !target().wgmma ? 32 : 64;
}

Tilings conv_tilings(const Convolution& c, bool may_split) {
  const int64_t k = chunk_of(c);
  if (c.x.dtype() == f32) return {whole(128, 64, k, 8), whole(32, 64, k, 2)};
  if (!target().wgmma) return {whole(128, 128, k, 8), whole(128, 64, k, 4), whole(64, 64, k, 4)};
  Tilings all{{whole(128, 256, k, 8), 4}, in_turn(192, 128, k), in_turn(128, 128, k),
              in_turn(64, 256, k),        in_turn(128, 64, k),  in_turn(64, 128, k),
              in_turn(64, 64, k)};
  if (may_split)
    for (const Tiling& t :
         {all[0].tiling, whole(128, 128, k, 8), whole(64, 128, k, 4), whole(64, 64, k, 4)})
      all.emplace_back(with_split(t), 4);
  // TMA is slow to fill a whole box past the edge with zeros, so tiles that would need it narrow.
  const int64_t outputs = specialize(c.outputs());
  for (TilingChoice& choice : all)
    for (const int64_t narrower : {192, 160, 128, 64})
      if (int64_t& n = choice.tiling.n; cdiv(outputs, n) * n - outputs >= 64)
        n = std::min(n, narrower);
  return all;
}

/// Sets `found_nan`, if that is given, where a result is NaN.
void multiply_patches(const Convolution& c, const std::optional<Tensor>& found_nan = {}) {
  const int64_t inputs = c.inputs();
  const Tensor weights = c.matrices_by_tap(), y = c.y.flatten(0, -2);
  const int64_t outputs = specialize(c.outputs());
  const int phases = Phase::count(c.axes);
  const bool is_one_product = c.groups == 1 && phases == 1 && !found_nan;
  // TMA finds the rows of an im2col tile at about one in four cycles.
  Workload sizes{.m = c.places(),
                 .n = outputs,
                 .k = cdiv(cdiv(inputs, 64) * c.taps(), phases) * 64,
                 .input = c.x.dtype(),
                 .a = {.time = 250},
                 .b = {.time = 30},
                 .batches = c.groups * phases,
                 .taps = c.taps()};
  const Tiling t = choose_tiling(conv_tilings(c, is_one_product), sizes, "blocking");
  const int64_t chunks = cdiv(inputs, t.k);
  const auto of_group = [&](const Tensor& all, const Value& group) {
    return all.unflatten(-1, {c.groups, outputs}).select(-2, group);
  };
  const auto product = [&](const Value& i, const Value& j, const Value& group, const Phase& phase,
                           const Value& first_step, const Value& end_step) -> Value {
    const Patches patches(c.x, c.slides(), t.m, i * t.m);
    Var acc = zeros({t.m, t.n}, f32);
    for (Value step : range(first_step, end_step)) {
      const Phase::Tap tap = phase.tap(step / chunks);
      acc = mma(load(patches.tile(tap.offsets, t.k, group * inputs + step % chunks * t.k)),
                weights.tile({t.k, t.n}, {group, tap.number, step % chunks, j}), acc);
    }
    if (!c.bias) return acc;
    return acc + widen(load(of_group(*c.bias, group).tile({t.n}, {j}), {.mask = first_step == 0}));
  };
  // With a constant count of steps, the assembler may unroll them all and run out of registers.
  if (is_one_product) {
    sizes.k = weights.dim(1) * chunks * t.k;
    const auto tile = [&](const TileWork& w) {
      return product(w.row, w.column, 0, Phase(c.axes, 0), w.first_step, w.end_step);
    };
    return launch_product(t, sizes, tile, store_to(y));
  }

  std::vector<Slide> interleaved;
  for (const SpatialAxis& axis : c.axes) interleaved.push_back(axis.output_slide());
  const Value rows = cdiv(c.places(), t.m), columns = cdiv(outputs, t.n) * c.groups * phases;
  launch_blocks(t, rows, columns, [&] {
    for (auto [i, column] : my_tiles(rows, columns)) {
      const Phase phase(c.axes, column % phases);
      const Value group = column / phases % c.groups, j = column / phases / c.groups;
      const Value acc = product(i, j, group, phase, 0, phase.tap_count() * chunks);
      if (found_nan)
        atomic_or(found_nan->broadcast_to({t.m, 1}), 1,
                  {.mask = isnan(sum(acc, 1, keep_dims)), .order = Order::relaxed});
      store(phases == 1 ? of_group(y, group).tile({t.m, t.n}, {i, j})
                        : Patches(of_group(c.y, group), interleaved, t.m, i * t.m)
                              .tile(phase.offsets(), t.n, j * t.n),
            cast(acc, y.dtype()));
    }
  });
}

/// The weights of `count` groups at a time as those of one, with zeros between different groups.
/// The same launch clears `flag`.
Tensor block_diagonal(const Convolution& c, int count, const Tensor& flag) {
  const Tensor from = c.weight.flatten(1, -2);
  const Value narrow = from.dim(2), each = from.dim(0) / c.groups;
  Values shape = c.weight.shape();
  shape.back() = narrow * count;
  const Tensor result = aligned_workspace(shape, from.dtype()), lines = result.flatten(0, -2);
  const Shape tile{16, 64};
  launch_early({.grid = {cdiv(lines.dim(0), tile[0]), cdiv(lines.dim(1), tile[1])}, .warps = 4},
               [&] {
                 const Tensor own = lines.tile(tile, {block(0), block(1)});
                 const Value channel = coords(own, 0) / c.taps(),
                             column = coords(own, 1) - channel / each % count * narrow;
                 store(own, gather(from, {channel, coords(own, 0) % c.taps(), column}));
                 for (auto _ : when(block(0) + block(1) == 0)) store(flag, 0);
               });
  return result;
}

/// If `flag` is set, computes the convolution again from its definition, which is slow.
void redo_if(const Tensor& flag, const Convolution& c) {
  const Tensor weights = c.matrices_by_tap(), y = c.y.flatten(0, -2);
  const Shape tile{16, 32};
  const Value across = cdiv(y.dim(1), tile[1]), tiles = cdiv(y.dim(0), tile[0]) * across;
  launch_early({.grid = minimum(4 * sm_count(), tiles), .warps = 4, .stages = 1}, [&] {
    for (Value i : range(block(), where(load(flag) != 0, tiles, 0), block_count())) {
      const Value pixel = i / across * tile[0] + iota(tile, 0),
                  channel = i % across * tile[1] + iota(tile, 1);
      const Value group = channel / c.outputs();
      Var acc = zeros(tile, f32);
      for (Value step : range(c.taps() * c.inputs())) {
        Value rest = pixel, taps = step / c.inputs(), counts = true;
        Values at(c.x.rank());
        for (int a = c.spatial(); a > 0; --a) {
          const SpatialAxis& axis = c.axes[a - 1];
          const Value place = take_digit(rest, c.y.dim(a));
          const Value shift = take_digit(taps, axis.size) * axis.dilation - axis.padding;
          at[a] = axis.transposed ? (place - shift) / axis.stride : place * axis.stride + shift;
          if (axis.transposed) counts = counts && (place - shift) % axis.stride == 0;
        }
        at.front() = rest, at.back() = group * c.inputs() + step % c.inputs();
        const Value weight =
            gather(weights, {group, step / c.inputs(), step % c.inputs(), channel % c.outputs()});
        acc += where(counts, widen(gather(c.x, at)) * widen(weight), 0);
      }
      if (c.bias) acc += widen(gather(*c.bias, {channel}));
      store(y.tile(tile, {i / across, i % across}), cast(acc, y.dtype()));
    }
  });
}

void multiply_pixels(const Convolution& c) {
  const Tensor y = c.y.flatten(0, -2).expand_dims(0);
  const Tensor weight = c.weight.flatten(0, -2).expand_dims(0);
  gemm(c.x.flatten(0, -2).expand_dims(0), c.is_transposed() ? weight : weight.transpose(),
       c.x.dtype(), [&](const Value& acc, const ProductTile& tile) {
         store(tile.of(y),
               cast(c.bias ? acc + widen(load(tile.columns_of(*c.bias))) : acc, y.dtype()));
       });
}

}  // namespace

void convolve_by_products(const Convolution& given) {
  Convolution c = with_taps_as_channels(given);
  const auto is_pointwise = [](const SpatialAxis& axis) {
    return axis.size == 1 && axis.stride == 1 && axis.padding == 0 && axis.output_padding == 0;
  };
  if (c.groups == 1 && std::ranges::all_of(c.axes, is_pointwise)) return multiply_pixels(c);
  c.x = in_aligned_rows(c.x);
  const int count = groups_in_a_tile(c);
  if (c.groups == 1 || (count == 1 && c.inputs() % chunk_of(c) == 0)) {
    c.weight = in_aligned_rows(c.weight);
    return multiply_patches(c);
  }
  // A tile has channels of other groups, which meet weights of zero. That is right unless one of
  // them is infinite or NaN, which then shows as a NaN in the result.
  const Tensor found_nan = workspace({}, i32);
  Convolution merged = c;
  merged.weight = block_diagonal(c, count, found_nan);
  merged.groups = c.groups / count;
  multiply_patches(merged, found_nan);
  redo_if(found_nan, c);
}

}  // namespace kiln::kernels::detail
