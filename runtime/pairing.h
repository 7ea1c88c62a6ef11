#pragma once

#include "kernel.h"

namespace kiln {

/// How a kernel's backward kernel is called. Its name and its parameters' names say that, so a pair
/// stays one in a bundle:
///
///   softmax(x, axis)                                 gives y
///   softmax_backward(grad, y, axis, want_x = true)   gives the gradient of x
struct KILN_API Pairing {
  static constexpr std::string_view suffix = "_backward", want_prefix = "want_";
  /// A flag that lets one output stand for a later, equal one. That is then an empty tensor of
  /// bools, [0, the earlier one's number].
  static constexpr std::string_view share_flag = "share_gradients";

  /// What a parameter of the backward kernel takes.
  struct Source {
    enum class Kind : uint8_t {
      argument,  ///< The forward call's argument of the same name.
      gradient,  ///< `grad`, `grad1`, ...: that of a forward output.
      output,    ///< `out1`, ...: that forward output. Any other tensor takes the next one.
      want,      ///< `want_NAME`: whether that argument's gradient is needed.
      setting,   ///< Its default.
    };
    Kind kind = Kind::setting;
    int index = 0;  ///< Of the forward kernel's parameter or output.
  };

  /// Throws if `backward` has a parameter that nothing can fill.
  Pairing(const Kernel& forward, const Kernel& backward);

  std::vector<Source> sources;
  /// For each output of the backward kernel, the forward parameter whose gradient it is.
  std::vector<int> gradients;
};

/// The kernel named `NAME_backward` that has a `want_` flag, or null.
KILN_API const Kernel* find_backward(const Kernel& forward, std::span<const Kernel> kernels);

}  // namespace kiln
