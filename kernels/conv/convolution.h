#pragma once

#include <span>

#include "kernels/common.h"

// What a convolution computes, apart from any schedule. A transposed convolution of stride s is s
// convolutions of stride 1, one for each phase of the output, each with the taps that reach it.
namespace kiln::kernels::detail {

/// One spatial axis.
struct SpatialAxis {
  int size = 1, stride = 1, padding = 0, dilation = 1;
  int output_padding = 0;  ///< More outputs at the end, or if negative, fewer.
  bool transposed = false;

  int span() const { return (size - 1) * dilation + 1; }
  int phases() const { return transposed ? stride : 1; }
  Value output_extent(const Value& input) const;
  /// The window over the input, which has the taps of all phases.
  Slide slide() const;
  /// The window over the output, which has one element of each phase for `places` places of
  /// `slide`.
  Slide output_slide(int places = 1) const;

  /// The taps of a phase are `first_tap`, and from there each `tap_step`.
  int tap_step() const;
  Value first_tap(const Value& phase) const;
  /// Where a tap is in the sliding window.
  template <class Integer>
  Integer offset(const Integer& tap, const Integer& phase) const {
    return transposed ? (phase + padding - tap * dilation) / stride + slide().before
                      : tap * dilation;
  }

 private:
  /// How many more outputs a transposed convolution has than `stride` for each input.
  int surplus() const { return span() - 2 * padding + output_padding - stride; }
};

/// The taps that reach one phase of the output.
class Phase {
 public:
  struct Tap {
    Values offsets;  ///< In the sliding window.
    Value number;    ///< Among all taps, in row-major order.
  };

  Phase(std::span<const SpatialAxis> axes, Value number);
  static int count(std::span<const SpatialAxis> axes);

  /// In the output's window.
  const Values& offsets() const { return offsets_; }
  Value tap_count() const;
  Tap tap(Value index) const;

 private:
  std::span<const SpatialAxis> axes_;
  Values offsets_, first_taps_, counts_;
};

/// A checked call. All tensors have their channels last.
struct Convolution {
  int spatial() const { return static_cast<int>(axes.size()); }
  bool is_transposed() const { return axes[0].transposed; }
  int64_t taps() const;
  /// Channels in a group.
  int64_t inputs() const { return specialize(x.dim(-1) / groups); }
  Value outputs() const { return y.dim(-1) / groups; }
  std::vector<Slide> slides() const;
  /// How many places the window takes, in the whole batch.
  Value places() const;
  /// `weight` as [groups, taps, inputs, outputs].
  Tensor matrices_by_tap() const;

  Tensor x;       ///< [N, spatial axes, groups * inputs]
  Tensor weight;  ///< [groups * outputs, kernel, inputs], or transposed, [groups * inputs, kernel,
                  ///< outputs]
  Tensor y;       ///< [N, spatial axes, groups * outputs]
  std::optional<Tensor> bias;
  std::vector<SpatialAxis> axes;
  int groups = 1;
};

/// Splits off the last digit of `number`.
inline Value take_digit(Value& number, const Value& radix) {
  const Value digit = number % radix;
  number = number / radix;
  return digit;
}

/// The same convolution, with the taps of its last axes moved into the channels where those are too
/// few for tensor cores. It launches a copy of x if it must.
Convolution with_taps_as_channels(Convolution c);
/// How many groups fill a tile together.
int groups_in_a_tile(const Convolution& c);

/// Stores the gradient of the weight of a convolution that is not transposed, in the place of
/// `weight`. `y` is the gradient of the result.
void find_weight_gradient(const Convolution& c);
void convolve_by_products(const Convolution& c);

/// Whether each channel has a filter of its own, which is small enough for the two below.
bool suits_depthwise(const Convolution& c);
void convolve_depthwise(const Convolution& c);
/// Gives parts of the weight's gradient, as f32[parts, channels, taps, 1].
Tensor depthwise_gradient_parts(const Convolution& c);

}  // namespace kiln::kernels::detail
