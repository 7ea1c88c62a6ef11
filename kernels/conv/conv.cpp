// Convolution as a product whose rows are the places of a sliding window, and whose inner axis is
// the taps and the channels. A transposed convolution of stride s is s convolutions of stride 1,
// one for each phase of the output, each with the taps that reach that phase.

#include <algorithm>
#include <numeric>

#include "kernels/common.h"
#include "kernels/families.h"
#include "kernels/gemm/blocking.h"

namespace kiln::kernels {
namespace {

constexpr int greatest_setting = 4096, greatest_phases = 64;

int floor_quotient(int a, int b) { return a / b - (a % b < 0 ? 1 : 0); }

/// One spatial axis.
struct Axis {
  int size, stride, padding, dilation, output_padding;
  bool transposed;

  int span() const { return (size - 1) * dilation + 1; }
  int phases() const { return transposed ? stride : 1; }
  /// How many more outputs a transposed convolution has than `stride` for each input.
  int surplus() const { return span() - 2 * padding + output_padding - stride; }
  Value output_extent(const Value& input) const {
    return transposed ? input * stride + surplus() : slide().count(input);
  }

  Slide slide() const {
    if (!transposed) return {span(), stride, padding, padding};
    const int before = floor_quotient(span() - 1 - padding, stride);
    const int reach = (padding + stride - 1) / stride;
    return {before + reach + 1, 1, before, reach - floor_quotient(-surplus(), stride)};
  }

  /// The taps of a phase are `first_tap`, and from there each `tap_step`.
  int tap_step() const { return phases() / std::gcd(phases(), dilation); }
  Value first_tap(const Value& phase) const {
    if (phases() == 1) return 0;
    Value first = size;
    for (int tap = 0; tap < std::min(size, tap_step()); ++tap)
      first = where((phase + padding - tap * dilation) % stride == 0, tap, first);
    return first;
  }
  /// Where a tap is in the sliding window.
  Value offset(const Value& tap, const Value& phase) const {
    return transposed ? (phase + padding - tap * dilation) / stride + slide().before
                      : tap * dilation;
  }
};

/// All tensors have their channels last.
struct Problem {
  Tensor x;        ///< [N, spatial axes, groups * inputs]
  Tensor weights;  ///< [groups, taps, inputs, outputs]
  Tensor y;        ///< [N, spatial axes, groups * outputs]
  std::optional<Tensor> bias;
  std::vector<Axis> axes;
  int groups;
  /// Each channel has its own filter. They count as one group, with weights for one input.
  bool depthwise;
};

std::vector<Blocking> conv_blockings(const Problem& p, int64_t inputs) {
  const DType type = p.x.dtype();
  if (p.depthwise) return {{32, 128 / size_of(type), 1, 2}};
  if (type == f32) return {{128, 64, 16, 8}, {32, 64, 16, 2}};
  const int64_t k = inputs <= 16 ? 16 : inputs <= 32 || !target().wgmma ? 32 : 64;
  if (!target().wgmma) return {{128, 128, k, 8}, {128, 64, k, 4}, {64, 64, k, 4}};
  return {{128, 256, k, 8}, {192, 128, k, 4}, {128, 128, k, 4}, {64, 256, k, 4},
          {128, 64, k, 4},  {64, 128, k, 4},  {64, 64, k, 4}};
}

/// Splits off the last digit of `number`.
Value take_digit(Value& number, const Value& radix) {
  const Value digit = number % radix;
  number = number / radix;
  return digit;
}

void convolve(const Problem& p) {
  const int spatial = static_cast<int>(p.axes.size());
  const int64_t inputs = specialize(p.weights.dim(2));
  // TMA can store the result only if its rows are known to be whole 16-byte runs.
  const int run = 16 / size_of(p.y.dtype());
  const Value outputs =
      assume_multiple(p.weights.dim(3), choose(p.weights.dim(3) % run == 0) ? run : 1);
  std::vector<Slide> slides, interleaved;
  Value places = p.x.dim(0);
  int phases = 1;
  for (const Axis& axis : p.axes) {
    slides.push_back(axis.slide());
    interleaved.push_back({axis.phases(), axis.phases(), 0, axis.phases() - 1});
    places = places * slides.back().count(p.x.dim(static_cast<int>(slides.size())));
    phases *= axis.phases();
  }
  // TMA finds the rows of an im2col tile at about one in four cycles, so a 1x1 kernel does without.
  const bool pointwise = std::ranges::all_of(slides, [](const Slide& s) {
    return s.span == 1 && s.step == 1 && s.before == 0 && s.after == 0;
  });
  const Blocking t = choose_blocking(conv_blockings(p, inputs),
                                     {.m = places * p.groups * phases,
                                      .n = outputs,
                                      .k = cdiv(cdiv(inputs, 64) * p.weights.dim(1), phases) * 64,
                                      .row_cost = pointwise ? 20 : 40,
                                      .column_cost = pointwise ? 20 : 5});
  const int64_t chunks = cdiv(inputs, t.k);
  const Value rows = cdiv(places, t.m), columns = cdiv(outputs, t.n);
  launch_blocks(t, rows, columns * p.groups * phases, [&] {
    for (auto [i, column] : my_tiles(rows, columns * p.groups * phases)) {
      Value rest = column, steps = chunks;
      Values phase(spatial), first_tap(spatial), taps(spatial);
      for (int a = 0; a < spatial; ++a) {
        phase[a] = take_digit(rest, p.axes[a].phases());
        first_tap[a] = p.axes[a].first_tap(phase[a]);
        taps[a] = cdiv(p.axes[a].size - first_tap[a], p.axes[a].tap_step());
        steps = steps * taps[a];
      }
      const Value group = take_digit(rest, p.groups), j = rest;
      // A chunk that could reach into the next group's channels needs an edge there.
      const bool overhangs = p.groups > 1 && inputs % t.k != 0;
      const Tensor x = overhangs ? p.x.slice(-1, group * inputs, inputs) : p.x;
      const Patches patches(x, slides, t.m, i * t.m);
      const auto input = [&](const Values& offsets, int64_t channels, const Value& first) {
        return load(pointwise ? x.flatten(0, spatial).window({t.m, channels}, {i * t.m, first})
                              : patches.tile(offsets, channels, first));
      };

      Var acc = zeros({t.m, t.n}, f32);
      for (Value step : range(steps)) {
        Value number = step, flat_tap = 0;
        const Value chunk = take_digit(number, chunks);
        Values offsets;
        for (int a = 0; a < spatial; ++a) {
          const Value tap = first_tap[a] + take_digit(number, taps[a]) * p.axes[a].tap_step();
          offsets.push_back(p.axes[a].offset(tap, phase[a]));
          flat_tap = flat_tap * p.axes[a].size + tap;
        }
        const Value channel = chunk * t.k + group * (overhangs ? 0 : inputs);
        const Tensor weights = p.weights.tile({t.k, t.n}, {group, flat_tap, chunk, j});
        if (p.depthwise)
          acc += widen(input(offsets, t.n, j * t.n)) * widen(load(weights));
        else
          acc = mma(input(offsets, t.k, channel), weights, acc);
      }

      const auto of_group = [&](const Tensor& all) {
        return all.unflatten(-1, {p.groups, outputs}).select(-2, group);
      };
      if (p.bias) acc += widen(load(of_group(*p.bias).tile({t.n}, {j})));
      store(phases == 1
                ? of_group(p.y.flatten(0, spatial)).tile({t.m, t.n}, {i, j})
                : Patches(of_group(p.y), interleaved, t.m, i * t.m).tile(phase, t.n, j * t.n),
            cast(acc, p.y.dtype()));
    }
  });
}

Tensor with_channels_last(const Tensor& tensor) {
  std::vector<int> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return tensor.permute(order);
}

/// A setting for all axes, and for the two before the last, their own if they have one.
struct Setting {
  int all;
  std::optional<int> height, depth;

  int on(int axes_after) const {
    return axes_after == 0 ? all : (axes_after == 1 ? height : depth).value_or(all);
  }
};

struct Settings {
  Setting stride, padding, dilation, output_padding;
  int groups;
  bool channels_last, transposed;
};

Axis checked(const Value& size, const Settings& s, int axes_after) {
  require(size >= 1 && size <= greatest_setting, "the kernel's extents must be from 1 to 4096");
  const Axis axis{static_cast<int>(specialize(size)), s.stride.on(axes_after),
                  s.padding.on(axes_after),           s.dilation.on(axes_after),
                  s.output_padding.on(axes_after),    s.transposed};
  require(std::min(axis.stride, axis.dilation) >= 1 && axis.padding >= 0 &&
              std::max({axis.stride, axis.dilation, axis.padding}) <= greatest_setting,
          "stride and dilation must be from 1 to 4096, and padding from 0 to 4096");
  require(axis.output_padding >= 0 && axis.output_padding < std::max(axis.stride, axis.dilation),
          "output_padding must be less than the stride or the dilation");
  require(axis.phases() <= greatest_phases, "a transposed convolution's stride is at most 64");
  return axis;
}

// These two arrange a weight, which has its channels last, as `Problem` wants it.
Tensor matrices_by_tap(const Tensor& w, const Settings& s) {
  const Tensor split =
      in_aligned_rows(w).flatten(1, -2).unflatten(0, {s.groups, w.dim(0) / s.groups});
  return s.transposed ? split.permute({0, 2, 1, 3}) : split.permute({0, 2, 3, 1});
}

Tensor filters_by_tap(const Tensor& w) {
  return in_aligned_rows(w.flatten(1, -1).transpose()).expand_dims(1).expand_dims(0);
}

void convolution(Tensor x, Tensor w, const std::optional<Tensor>& bias, const Settings& s) {
  require(x.rank() >= 3 && x.rank() <= 5 && w.rank() == x.rank(),
          "x and weight must both have 1, 2 or 3 spatial axes, and two others");
  require((is_half(x.dtype()) || x.dtype() == f32) && w.dtype() == x.dtype(),
          "x and weight must have one type: f16, bf16 or f32");
  if (!s.channels_last) {
    x = with_channels_last(x);
    w = with_channels_last(w);
  }
  require(s.groups >= 1, "groups must be positive");
  require(w.dim(0) % s.groups == 0, "groups must divide the weight's first extent");
  require(x.dim(-1) == (s.transposed ? w.dim(0) : w.dim(-1) * s.groups),
          "x and weight differ in their input channels");
  require(w.numel() > 0, "the weight is empty");
  const Value channels = s.transposed ? w.dim(-1) * s.groups : w.dim(0);
  if (bias) require_shape(*bias, {channels}, "bias must have one element for each output channel");
  require(!bias || bias->dtype() == x.dtype(), "bias must have x's type");

  const int spatial = x.rank() - 2;
  for (const Setting& setting : {s.stride, s.padding, s.dilation, s.output_padding})
    require((spatial > 1 || !setting.height) && (spatial > 2 || !setting.depth),
            "a setting is given for a height or depth that x does not have");
  std::vector<Axis> axes;
  Values shape{x.dim(0)};
  for (int a = 1; a <= spatial; ++a) {
    axes.push_back(checked(w.dim(a), s, spatial - a));
    shape.push_back(axes.back().output_extent(x.dim(a)));
    require(x.dim(a) > 0 && shape.back() > 0, "the kernel does not fit in x with this padding");
  }
  shape.insert(s.channels_last ? shape.end() : shape.begin() + 1, channels);
  const Tensor y = output(shape, x.dtype());
  work(2 * cast((s.transposed ? x : y).numel(), i64) * (w.numel() / w.dim(0)),
       (cast(x.numel(), i64) + w.numel() + y.numel()) * size_of(x.dtype()));

  const bool depthwise = s.groups > 1 && choose(w.dim(0) == s.groups && w.dim(-1) == 1);
  const Tensor weights = depthwise ? filters_by_tap(w) : matrices_by_tap(w, s);
  convolve({in_aligned_rows(x), weights, s.channels_last ? y : with_channels_last(y), bias, axes,
            depthwise ? 1 : s.groups, depthwise});
}

using Own = std::optional<int>;

void conv(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, int groups,
          bool channels_last, int stride, Own stride_h, Own stride_d, int padding, Own padding_h,
          Own padding_d, int dilation, Own dilation_h, Own dilation_d, int output_padding,
          Own output_padding_h, Own output_padding_d, bool transposed) {
  convolution(x, weight, bias,
              {{stride, stride_h, stride_d},
               {padding, padding_h, padding_d},
               {dilation, dilation_h, dilation_d},
               {output_padding, output_padding_h, output_padding_d},
               groups,
               channels_last,
               transposed});
}

}  // namespace

void add_conv_kernels(std::vector<Kernel>& library) {
  std::vector<ParameterName> names = {
      "x",           "weight",        "bias",       {"groups", 1},  {"channels_last", false},
      {"stride", 1}, "stride_h",      "stride_d",   {"padding", 0}, "padding_h",
      "padding_d",   {"dilation", 1}, "dilation_h", "dilation_d"};
  library.push_back(define("conv", conv, names, 0, Own(), Own(), false));
  names.insert(names.end(), {{"output_padding", 0}, "output_padding_h", "output_padding_d"});
  library.push_back(define("conv_transpose", conv, names, true));
}

}  // namespace kiln::kernels
