#include "kernels/conv/convolution.h"

#include <bit>
#include <numeric>

#include "dsl/launch_early.h"

namespace kiln::kernels::detail {
namespace {

int floor_quotient(int a, int b) { return a / b - (a % b < 0 ? 1 : 0); }

/// A copy of x whose pixels each hold a whole window of the axes from `first` on: a partial im2col.
Tensor gather_windows(const Convolution& c, int first, int64_t channels) {
  const int run = 16 / size_of(c.x.dtype());
  const int64_t padded = cdiv(channels, run) * run, inputs = c.inputs();
  Values shape = c.x.shape();
  for (int a = first; a < c.spatial(); ++a) shape[a + 1] = c.y.dim(a + 1);
  shape.back() = padded;
  const Tensor result = workspace(shape, c.x.dtype()), pixels = result.flatten(0, -2);
  const auto width = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(padded, 64)));
  const Shape tile{2048 / width, width};
  const int64_t across = cdiv(padded, width);
  launch_early({.grid = cdiv(pixels.dim(0), tile[0]) * across, .warps = 4}, [&] {
    const Values index{block() / across, block() % across};
    Value pixel = index[0] * tile[0] + iota(tile, 0), column = index[1] * width + iota(tile, 1);
    const Value is_used = column < channels;
    Values at(shape.size());
    at.back() = take_digit(column, inputs);
    for (int a = c.spatial() - 1; a >= 0; --a) {
      const SpatialAxis& axis = c.axes[a];
      const Value place = take_digit(pixel, shape[a + 1]);
      at[a + 1] = a < first ? place
                            : place * axis.stride - axis.padding +
                                  take_digit(column, axis.size) * axis.dilation;
    }
    at[0] = pixel;
    store(pixels.tile(tile, index), gather(c.x, at, {.mask = is_used}));
  });
  return result.slice(-1, 0, channels);
}

}  // namespace

Value SpatialAxis::output_extent(const Value& input) const {
  return transposed ? input * stride + surplus() : slide().count(input);
}

Slide SpatialAxis::slide() const {
  if (!transposed) return {span(), stride, padding, padding + output_padding * stride};
  const int before = floor_quotient(span() - 1 - padding, stride);
  const int reach = (padding + stride - 1) / stride;
  return {before + reach + 1, 1, before, reach - floor_quotient(-surplus(), stride)};
}

Slide SpatialAxis::output_slide(int places) const {
  const int count = places * phases();
  return {count, count, 0, count - 1};
}

int SpatialAxis::tap_step() const { return phases() / std::gcd(phases(), dilation); }

Value SpatialAxis::first_tap(const Value& phase) const {
  if (phases() == 1) return 0;
  Value first = size;
  for (int tap = 0; tap < std::min(size, tap_step()); ++tap)
    first = where((phase + padding - tap * dilation) % stride == 0, tap, first);
  return first;
}

Phase::Phase(std::span<const SpatialAxis> axes, Value number) : axes_(axes) {
  for (const SpatialAxis& axis : axes) {
    offsets_.push_back(take_digit(number, axis.phases()));
    first_taps_.push_back(axis.first_tap(offsets_.back()));
    counts_.push_back(cdiv(axis.size - first_taps_.back(), axis.tap_step()));
  }
}

int Phase::count(std::span<const SpatialAxis> axes) {
  int phases = 1;
  for (const SpatialAxis& axis : axes) phases *= axis.phases();
  return phases;
}

Value Phase::tap_count() const {
  Value count = 1;
  for (const Value& own : counts_) count = count * own;
  return count;
}

Phase::Tap Phase::tap(Value index) const {
  Tap found{.number = 0};
  for (size_t a = 0; a < axes_.size(); ++a) {
    const Value own = first_taps_[a] + take_digit(index, counts_[a]) * axes_[a].tap_step();
    found.offsets.push_back(axes_[a].offset(own, offsets_[a]));
    found.number = found.number * axes_[a].size + own;
  }
  return found;
}

int64_t Convolution::taps() const {
  int64_t count = 1;
  for (const SpatialAxis& axis : axes) count *= axis.size;
  return count;
}

std::vector<Slide> Convolution::slides() const {
  std::vector<Slide> all;
  for (const SpatialAxis& axis : axes) all.push_back(axis.slide());
  return all;
}

Value Convolution::places() const {
  Value count = x.dim(0);
  for (int a = 0; a < spatial(); ++a) count = count * axes[a].slide().count(x.dim(a + 1));
  return count;
}

Tensor Convolution::matrices_by_tap() const {
  const Tensor split = weight.flatten(1, -2).unflatten(0, {groups, weight.dim(0) / groups});
  return is_transposed() ? split.permute({0, 2, 1, 3}) : split.permute({0, 2, 3, 1});
}

Convolution with_taps_as_channels(Convolution c) {
  const int64_t inputs = c.inputs();
  if (c.groups > 1 || c.is_transposed() || inputs % 64 == 0) return c;
  const SpatialAxis last = c.axes.back();
  int first = c.spatial();
  if (inputs < 16) {
    // Overlapping windows make the copy larger than x, so all but the last must fit in one tile.
    int64_t channels = inputs;
    for (; first > 0; channels *= c.axes[--first].size) {
      const SpatialAxis& axis = c.axes[first - 1];
      if (axis.stride < axis.span() && channels * axis.size > (first == c.spatial() ? 256 : 64))
        break;
    }
    if (channels == inputs) return c;
    c.x = gather_windows(c, first, channels);
  } else if (last.size > 1 && last.stride == last.span() && last.dilation == 1 &&
             last.padding == 0 && choose(c.x.dim(-2) % last.size == 0)) {
    // Windows that lie side by side need no copy.
    c.x = c.x.unflatten(-2, {c.y.dim(-2), last.size}).flatten(-2, -1);
    --first;
  } else {
    return c;
  }
  c.weight = c.weight.flatten(first + 1, -1);
  for (int a = first; a < c.spatial(); ++a) c.axes[a] = {}, c.weight = c.weight.expand_dims(a + 1);
  return c;
}

int groups_in_a_tile(const Convolution& c) {
  if (c.groups == 1) return 1;
  const int64_t widest = std::max(c.inputs(), specialize(c.outputs()));
  int count = std::clamp<int64_t>(64 / widest, 1, c.groups);
  while (c.groups % count != 0) --count;
  return count;
}

}  // namespace kiln::kernels::detail
