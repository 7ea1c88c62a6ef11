#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../../runtime/dtype.h"
#include "../layout/layout.h"
#include "target.h"

namespace kiln {

/// One tensor-core instruction. As in CuTe, each layout maps (thread, value) to a column-major
/// index: into MxK for `a`, NxK for `b`, and MxN for `c`. Values are in the registers' order.
struct MmaAtom {
  std::string name;  ///< Such as "mma.m16n8k16.bf16" or "wgmma.m64n256k16.bf16".
  std::string instruction;
  DType input = f16, input_b = f16, accumulator = f32;
  int m = 0, n = 0, k = 0;
  int threads = 32;
  bool asynchronous = false;  ///< Then b comes from shared memory, and has no layout.
  Layout a, b, c;
  bool sparse = false;  ///< Then a has K/2 columns.
};

/// The warp-wide atom for `input`, if the target has one.
KILN_API std::optional<MmaAtom> warp_atom(const Target& target, DType input);
/// The warpgroup-wide atom for `input` that is `n` wide, if the target has one.
KILN_API std::optional<MmaAtom> warpgroup_atom(const Target& target, DType input, int n);
/// The 2:4 sparse form of an atom, which is twice as deep. Only 16-bit types have one.
KILN_API std::optional<MmaAtom> sparse_atom(const Target& target, std::optional<MmaAtom> dense);
/// The atom of 64 or 128 rows that accumulates in tensor memory, if the target has one. Its layouts
/// are those in which `warps` warps load and store its cells: 4, or for 128 rows also 8.
KILN_API std::optional<MmaAtom> tensor_memory_atom(const Target& target, DType input, int m, int n,
                                                   int warps);
KILN_API std::optional<MmaAtom> atom_named(const Target& target, std::string_view name);

}  // namespace kiln
