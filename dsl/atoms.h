#pragma once

#include "../compiler/targets/atoms.h"
#include "schedule.h"

// Atoms: single instructions, each with the layouts of its operands. They are named by strings,
// Kiln's or CuTe's, which `kiln layout --atoms` lists.
namespace kiln {

/// Such as "mma.m16n8k16.f16", "SM80_16x8x16_F32F16F16F32_TN" or "fma.f32", on any target.
KILN_API MmaAtom mma_atom(std::string_view name, Location where = Location::current());

class KILN_API CopyAtom : public by_argument::Found {
 public:
  enum class Kind : uint8_t {
    plain,
    cp_async,
    ldmatrix,
    stmatrix,
    tma_load,
    tma_store,
    tensor_memory_load,
    tensor_memory_store,
  };

  /// Plain loads and stores of any type, as wide as the layouts allow.
  CopyAtom() = default;
  /// Such as "copy.b128", "cp.async.cg.b128", "ldmatrix.x4.trans" or "SM75_U32x4_LDSM_N".
  CopyAtom(std::string_view name, DType type, Location where = Location::current());

  /// A TMA load that ends as one arrival on `barrier`.
  CopyAtom with(const Barrier& arrival) const;

  std::string name = "copy";
  Kind kind = Kind::plain;
  std::optional<DType> dtype;
  /// Each maps (thread, value) to an element of what one instruction moves.
  Layout source{{1, 1}, {0, 0}}, destination = source;
  std::optional<Barrier> barrier;
};

struct AtomName {
  std::string name, in_cute;
};
/// Every atom. Of those that come in many widths, a few.
KILN_API std::vector<AtomName> atom_names();

}  // namespace kiln
