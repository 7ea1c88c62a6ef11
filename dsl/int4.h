#pragma once

#include "core/value.h"

// Tiles of 4-bit integers, packed in the order that tensor cores want. Four 32-bit words hold 32
// neighbours of a row: nibble i of word t is number 8 (i % 4) + 2 t + i / 4.
namespace kiln {

/// Integers from 0 to 15, as [rows, K], become i32[rows, K/8]. K is a multiple of 32.
KILN_API Value pack_int4(const Operand& numbers);
/// The numbers minus `zero`, exactly, as f16 or bf16[rows, K]. `zero` is an integer from 0 to 127,
/// or a [rows, 1] tile of them.
KILN_API Value unpack_int4(const Operand& words, const Operand& zero, DType type);

}  // namespace kiln
