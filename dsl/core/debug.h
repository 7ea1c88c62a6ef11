#pragma once

#include <string>
#include <string_view>

#include "tensor.h"

namespace kiln {

/// What is known while tracing, such as "bf16[128,64]", "i32 7" or "global f32[?,64] o
/// (?,64):(?,1)". A tile ends with its thread-value layout in the same way. If that is the
/// compiler's choice, the kernel is first traced once with no layout here, to find it.
KILN_API std::string to_string(const Value& value);
KILN_API std::string to_string(const Tensor& tensor);
inline std::string to_string(const Var& var) { return to_string(Value(var)); }

/// Prints a line on the device, with a value in place of each `{}`. With tiles, which broadcast
/// together, it prints a line for each element, after its index. It slows `mma_async` down.
KILN_API void print(std::string_view format, const Values& values = {},
                    Location where = Location::current());
/// Stops the kernel, with the message and this line, if any element of `condition` is false.
/// `values` are integers that broadcast with it: that element's take the place of each `{}`.
KILN_API void check(const Operand& condition, std::string_view message, const Values& values = {});

}  // namespace kiln
