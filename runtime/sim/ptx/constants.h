#pragma once

#include <string_view>

#include "runtime/sim/ptx/syntax.h"

// The operators of PTX's constant expressions. They work on 64-bit integers and on doubles, and
// never mix the two. Where the ISA is silent or ptxas differs from it, they follow ptxas.
namespace kiln::sim {

struct Constant {
  Term::Kind kind = Term::Kind::integer;  ///< Or `single` or `real`.
  uint64_t bits = 0;
  bool is_unsigned = false;
};

/// As in C: from 1 for `||` to 10 for `*`. It is 0 for what is no binary operator.
int precedence_of(std::string_view symbol);

/// `symbol` is one of `+ - ! ~`, or the type of a cast.
Constant apply_unary(std::string_view symbol, Constant operand, uint32_t line);
Constant apply_binary(std::string_view symbol, Constant left, Constant right, uint32_t line);

}  // namespace kiln::sim
