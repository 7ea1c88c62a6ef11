#include "dsl/int4.h"

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/threads.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

Value pack_int4(const Operand& numbers) {
  Trace::in_launch(numbers.where, "pack_int4");
  if (numbers.rank() != 2 || numbers.dim(1) % 32 != 0 || !is_integer(numbers.dtype()))
    reject("pack_int4 needs integers of [rows, a multiple of 32], not {}", to_string(numbers));
  const Shape parts{numbers.dim(0), numbers.dim(1) / 32, 4, 4, 2};
  const Value nibbles = reshape(cast(numbers, i32) & 15, parts);
  return reshape(sum(nibbles << (4 * iota(parts, 2) + 16 * iota(parts, 4)), {2, 4}),
                 {parts[0], -1});
}

Value unpack_int4(const Operand& words, const Operand& zero, DType type) {
  Trace::in_launch(words.where, "unpack_int4");
  if (words.rank() != 2 || words.dim(1) % 4 != 0 || (words.dtype() != i32 && words.dtype() != u32))
    reject("unpack_int4 needs 32-bit words of [rows, a multiple of 4], not {}", to_string(words));
  if (type != f16 && type != bf16) reject("unpack_int4 gives f16 or bf16, not {}", name_of(type));
  const int64_t rows = words.dim(0);
  if (!is_integer(zero.dtype()) || (zero.rank() > 0 && zero.shape() != Shape{rows, 1}))
    reject("unpack_int4: the zero must be an integer, or [{},1] of them, not {}", rows,
           to_string(zero));
  // In the floats from `base` on, the last bit counts ones, so a number is set in by its bits.
  const uint32_t base = type == f16 ? 0x6400 : 0x4300, one = type == f16 ? 0x3c00 : 0x3f80;
  constexpr uint32_t both = 0x10001, sign = 0x8000;
  const Shape parts{rows, words.dim(1) / 4, 4, 4};
  const Value shifted =
      reshape(bitcast(words, u32), {rows, parts[1], 1, 4}) >> cast(4 * iota(parts, 2), u32);
  const Value offset = ((cast(zero, u32) & 127) + cast(base | sign, u32)) * both;
  const Value pairs = reshape(shifted, {rows, -1});
  const std::string text = fmt::format(
      ".reg .b32 set, one;\nlop3.b32 set, $1, {}, {}, 0xea;\nmov.b32 one, {};\n"
      "fma.rn.{}x2 $0, set, one, $2;",
      15 * both, base * both, one * both, name_of(type));
  return bitcast(inline_ptx(text, {u32}, {pairs, offset}, {.pure = true})[0], type);
}

}  // namespace kiln
