#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include "tensor_view.h"

namespace kiln {

/// One argument of a call: a tensor, a number, or nothing (an absent optional).
struct Argument {
  enum class Kind : uint8_t { none, tensor, integer, real };

  Argument() = default;
  Argument(const TensorView& view) : kind(Kind::tensor), tensor(view) {}
  Argument(std::integral auto value) : kind(Kind::integer), integer(static_cast<int64_t>(value)) {}
  Argument(std::floating_point auto value) : kind(Kind::real), real(value) {}
  Argument(DType type) : Argument(static_cast<int>(type)) {}
  /// From an `Array`, a DLPack tensor, or any type for which there is a `view_of`.
  template <class T>
    requires requires(const T& t) {
      { view_of(t) } -> std::convertible_to<TensorView>;
    }
  Argument(const T& owner) : kind(Kind::tensor), tensor(view_of(owner)) {}

  Kind kind = Kind::none;
  int64_t integer = 0;
  double real = 0;
  TensorView tensor;
};

/// A parameter of a kernel.
struct Parameter {
  enum class Kind : uint8_t {
    tensor,
    scalar,  ///< A run-time number, of type `dtype`.
    // Constants: each value is compiled apart.
    integer,
    real,
    flag,
    dtype,
  };

  std::string name;
  Kind kind = Kind::tensor;
  DType dtype = f32;
  /// A parameter with a default is passed by name; the default of an optional is `Kind::none`.
  bool has_default = false;
  Argument default_value;
};

}  // namespace kiln
