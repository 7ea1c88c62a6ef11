#pragma once

#include "compiler/analysis/integers.h"
#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/MapVector.h"

// Integer scalars as sums of terms, so that two spellings of one number compare equal: both
// `(k + 1) * 64` and `64 + (k << 6)` are 64 k + 64. A form equals its value but for overflow.
namespace kiln::ir {

struct Linear {
  int64_t constant = 0;
  llvm::SmallMapVector<Value, int64_t, 4> terms;  ///< Each with its factor, which is not 0.

  /// Adds `other` times `factor`.
  Linear& add(const Linear& other, int64_t factor = 1);
  Linear operator-(const Linear& other) const { return Linear(*this).add(other, -1); }
  bool operator==(const Linear& other) const {
    return constant == other.constant && (*this - other).terms.empty();
  }
  /// Whether its numbers are far from overflow, so that one more sum or product is safe.
  bool is_modest() const;
  /// The least and the greatest value that the terms' own ranges allow.
  std::pair<__int128, __int128> bounds() const;
};

/// What `op` multiplies its first operand by, if that is all it does and the number is modest.
std::optional<int64_t> constant_factor(Operation* op);

class Linearizer {
 public:
  Linearizer() = default;
  /// Also takes two values as one where the program requires them to be equal.
  explicit Linearizer(ProgramOp program);

  Linear of(Value value, int depth = 8) const;

 private:
  llvm::EquivalenceClasses<Value> equal_;
};

}  // namespace kiln::ir
