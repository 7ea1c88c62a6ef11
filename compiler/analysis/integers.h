#pragma once

#include "compiler/ir/facts.h"

// What is known of an integer scalar: a divisor and a range. In a loop over `k` from 0 to 100,
//
//   k << 6           is a multiple of 64, from 0 to 6336
//   (k << 6) / 2 + 8 is a multiple of 8, from 8 to 3176
//
// Integers wrap, so an operation that might overflow keeps its divisor and loses its range.
namespace kiln::ir {

/// Extents, strides and element counts below this get 32-bit indices. It leaves room to step past
/// the end of an axis without overflow.
inline constexpr int64_t small_limit = (int64_t{1} << 31) - (int64_t{1} << 24);

struct IntegerFacts {
  int64_t multiple = 1;                       ///< A power of two, at most 2^20.
  int64_t low = INT64_MIN, high = INT64_MAX;  ///< As a signed number.

  bool fits(Type type) const;
  /// Of the same value once it has wrapped around in `type`.
  IntegerFacts in(Type type) const;
  bool operator==(const IntegerFacts&) const = default;
};

/// From the operations close above `value`; of a value that a loop or a branch carries, nothing.
/// This is cheap, and works while the IR changes. A host value's range may exceed its type's, since
/// the host computes in 64 bits.
IntegerFacts host_facts_of(Value value);
/// Likewise, as the device sees the value.
inline IntegerFacts facts_of(Value value) { return host_facts_of(value).in(value.getType()); }
inline int64_t known_multiple(Value value) { return facts_of(value).multiple; }
inline bool is_never_negative(Value value) { return facts_of(value).low >= 0; }
/// For any divisor, not only a power of two.
bool is_multiple_of(Value value, int64_t divisor);

/// Of each of `values`, by a data-flow analysis of the whole program.
SmallVector<IntegerFacts> solve_integers(ProgramOp program, ArrayRef<Value> values);

}  // namespace kiln::ir
