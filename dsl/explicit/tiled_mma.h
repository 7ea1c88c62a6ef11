#pragma once

#include "dsl/tiled.h"

// What `mma` and `gemm` share.
namespace kiln::detail {

inline bool is_scalar(const MmaAtom& atom) { return atom.instruction.empty(); }
/// The name by which the compiler knows the atom, whichever way its operands are given.
std::string instruction_name(const MmaAtom& atom);
/// Refuses an atom that the target lacks.
void require_atom(const MmaAtom& atom);
void check_operand_types(const MmaAtom& atom, DType a, DType b);
/// `c + a b` for tiles [M,K], [K,N] and [M,N], by each thread on its fragments.
Value multiply_by_threads(const TiledMma& tiled, const Value& a, const Value& b, const Value& c);

}  // namespace kiln::detail
