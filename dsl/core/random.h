#pragma once

#include <array>

#include "value.h"

// Counter-based random numbers: a pure function of a seed and an integer counter, each of up to 64
// bits, so that results do not depend on tiling.
namespace kiln {

/// The four u32 words of Philox4x32-10.
KILN_API std::array<Value, 4> philox(const Operand& seed, const Operand& counter);
/// An f32 in [0, 1) from a word of `philox`.
KILN_API Value uniform_from_bits(const Operand& bits);
/// An f32 in [0, 1).
KILN_API Value random_uniform(const Operand& seed, const Operand& counter);
/// A standard normal f32.
KILN_API Value random_normal(const Operand& seed, const Operand& counter);

}  // namespace kiln
