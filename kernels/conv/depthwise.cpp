// Where each channel has its own filter, tensor cores have nothing to sum over. A thread takes a
// few channels of a strip of outputs along the last axis, and loads each pixel once for all of the
// strip's windows.

#include <map>

#include "dsl/launch_early.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm/product.h"
#include "kernels/map.h"

namespace kiln::kernels::detail {
namespace {

/// How a call is cut into strips. A tile has a row for each of `rows` strips.
struct Strips {
  explicit Strips(const Convolution& c)
      : last(c.axes.back()), outer(c.axes.data(), c.axes.size() - 1), inputs(c.slides()) {
    const Value across = last.slide().count(c.x.dim(-2));
    length = last.size > 16                                      ? 2
             : last.phases() > 1                                 ? 4
             : choose(cdiv(across, 7) * 7 < cdiv(across, 8) * 8) ? 7
                                                                 : 8;
    count = c.places() / across * cdiv(across, length);
    channels = c.groups % 64 == 0 && c.taps() <= 128 ? 64 : 32;
    const bool is_light =
        last.size > 8 || last.phases() > 2 || choose(count * c.groups < 1024 * target().sms);
    rows = 128 * tunable("channels", {2, 4}, is_light ? 2 : 4) / channels;
    Slide& slide = inputs.back();
    const int more = (length - 1) * slide.step;
    slide = {slide.span + more, slide.step * length, slide.before, slide.after + more};
    for (const SpatialAxis& axis : outer) outputs.push_back(axis.output_slide());
    outputs.push_back(last.output_slide(length));
  }

  /// Calls `body` for each output of a strip and each tap of the last axis that reaches it, with
  /// the input that they meet. `offsets` are those of the other axes.
  void for_each_term(
      const Patches& patches, const Values& offsets, const Value& channel,
      const std::function<void(int output, int tap, const Value& input)>& body) const {
    std::map<int, std::vector<std::pair<int, int>>> terms;
    for (int output = 0; output < length * last.phases(); ++output) {
      const int place = output / last.phases(), phase = output % last.phases();
      for (int tap = 0; tap < last.size; ++tap)
        if ((phase + last.padding - tap * last.dilation) % last.phases() == 0)
          terms[place * last.slide().step + last.offset(tap, phase)].emplace_back(output, tap);
    }
    for (const auto& [offset, uses] : terms) {
      const Value input = widen(load(tile(patches, offsets, offset, channel)));
      for (const auto& [output, tap] : uses) body(output, tap, input);
    }
  }

  Tensor tile(const Patches& patches, Values offsets, int offset, const Value& channel) const {
    offsets.emplace_back(offset);
    return patches.tile(offsets, channels, channel);
  }

  SpatialAxis last;
  std::span<const SpatialAxis> outer;
  std::vector<Slide> inputs, outputs;
  int length;  ///< In places of the window.
  int64_t rows, channels;
  Value count;
};

/// The filters of `count` channels from `first` on, as f32[taps, count] in shared memory.
Tensor shared_filters(const Convolution& c, int64_t count, const Value& first) {
  // They arrive as one run, since a transposing load would waste most of each access.
  const Shape shape{c.taps(), count};
  const Tensor run = shared({c.taps() * count}, c.weight.dtype(), "filters as stored");
  store(run, load(c.weight.flatten().window({c.taps() * count}, {first * c.taps()})));
  const Tensor filters = shared(Layout::row_major(shape), f32, "filters");
  store(filters, widen(gather(run, {iota(shape, 1) * c.taps() + iota(shape, 0)})));
  // Otherwise the compiler's barrier would be in the loop that reads them.
  sync_threads();
  return filters;
}

}  // namespace

bool suits_depthwise(const Convolution& c) {
  const SpatialAxis& last = c.axes.back();
  return c.groups > 1 && last.size <= 32 && last.phases() <= 4 && c.taps() <= 384 &&
         choose(c.x.dim(-1) == c.groups && c.y.dim(-1) == c.groups);
}

void convolve_depthwise(const Convolution& c) {
  const Strips s(c);
  const Tensor x = in_aligned_rows(c.x);
  const Tensor y = c.y.is_contiguous(-1) ? c.y : aligned_workspace(c.y.shape(), c.y.dtype());
  const int64_t across = cdiv(c.groups, s.channels);
  const Grid grid{cdiv(s.count, s.rows) * across, Phase::count(s.outer)};
  launch_early({.grid = grid, .warps = 4, .stages = 1}, [&] {
    const Value first = block() / across * s.rows, channel = block() % across * s.channels;
    const Tensor filters = shared_filters(c, s.channels, channel);
    const Value bias = c.bias ? widen(load(c.bias->window({s.channels}, {channel}))) : cast(0, f32);
    std::vector<Var> acc;
    for (int i = 0; i < s.length * s.last.phases(); ++i)
      acc.emplace_back(broadcast_to(bias, {s.rows, s.channels}));
    const Patches inputs(x, s.inputs, s.rows, first), outputs(y, s.outputs, s.rows, first);
    const Phase phase(s.outer, block(1));
    for (Value i : range(phase.tap_count())) {
      const Phase::Tap line = phase.tap(i);
      std::map<int, Value> weights;
      s.for_each_term(inputs, line.offsets, channel, [&](int output, int tap, const Value& input) {
        if (!weights.contains(tap))
          weights.emplace(
              tap, load(filters.tile({1, s.channels}, {line.number * s.last.size + tap, 0})));
        acc[output] += input * weights.at(tap);
      });
    }
    for (int i = 0; i < std::ssize(acc); ++i)
      store(s.tile(outputs, phase.offsets(), i, channel), cast(acc[i], y.dtype()));
  });
  if (!c.y.is_contiguous(-1)) map_elements({y}, {c.y}, [](const Values& same) { return same; });
}

Tensor depthwise_gradient_parts(const Convolution& c) {
  const Strips s(c);
  const Tensor x = in_aligned_rows(c.x), grad = in_aligned_rows(c.y);
  const int64_t across = cdiv(c.groups, s.channels), lines = c.taps() / s.last.size;
  const Value tiles = cdiv(s.count, s.rows),
              parts = clamp(8 * sm_count() / (across * lines), 1, maximum(tiles, 1));
  const Tensor result = workspace({parts, c.groups, c.taps(), 1}, f32);
  launch_early({.grid = {lines, across, parts}, .warps = 4, .stages = 1}, [&] {
    const Phase phase(s.outer, 0);
    const Phase::Tap line = phase.tap(block(0));
    const Value channel = block(1) * s.channels;
    std::vector<Var> acc;
    for (int tap = 0; tap < s.last.size; ++tap) acc.emplace_back(zeros({s.rows, s.channels}, f32));
    for (Value i : range(block(2), tiles, parts)) {
      const Patches inputs(x, s.inputs, s.rows, i * s.rows),
          outputs(grad, s.outputs, s.rows, i * s.rows);
      Values grads, exists;
      for (int output = 0; output < s.length; ++output) {
        const Tensor own = s.tile(outputs, phase.offsets(), output, channel);
        grads.push_back(widen(load(own))), exists.push_back(valid(own));
      }
      // A strip may pass the row's end, where a gradient of zero would not silence an infinite
      // input.
      s.for_each_term(inputs, line.offsets, channel, [&](int output, int tap, const Value& input) {
        acc[tap] = where(exists[output], acc[tap] + input * grads[output], acc[tap]);
      });
    }
    for (int tap = 0; tap < s.last.size; ++tap)
      store(result[block(2)]
                .select(2, 0)
                .select(1, line.number * s.last.size + tap)
                .window({s.channels}, {channel}),
            sum(acc[tap], 0));
  });
  return result;
}

}  // namespace kiln::kernels::detail
