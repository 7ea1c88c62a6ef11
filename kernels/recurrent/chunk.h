#pragma once

#include "kernels/recurrent/recurrence.h"

// A `Recurrence` over one chunk of tokens, as products of tiles. These functions are
// differentiated.
namespace kiln::kernels {

/// What the heads that share keys have in common: the products of all pairs of tokens, q k' and
/// k k', and then the [tokens, 1] scales of q and k.
Values pairs_of(const Recurrence& r, const Value& q, const Value& k);

/// What a chunk does that does not depend on its state, so that all chunks find it at once. A
/// token's error is its value less what the old state predicts, and its update is what it writes.
enum Factor : uint8_t {
  reads,    ///< [1, tokens]: the weight of the old state in each output.
  writes,   ///< [1, tokens]: of each update in the new state.
  keeps,    ///< [1, 1]: of the old state in the new.
  attends,  ///< [tokens, tokens]: of each update in each output.
  // Only the delta rule has the rest. Otherwise the updates are the values.
  erases,  ///< [1, tokens]: of the old state in each error.
  solves,  ///< [tokens, tokens]: of each error in each update.
};
inline int count_factors(const Recurrence& r) { return r.erases ? solves + 1 : attends + 1; }

/// The gates are [1, tokens]. In place of `solves` it gives a triangle, whose `unit_inverse` times
/// beta is that.
Values factors_of(const Recurrence& r, const Values& pairs, const Value& g, const Value& beta,
                  const Value& skip);

/// The inverse of 1 + lower, for a strictly lower triangle, by products that suit inputs of `type`.
/// If it is `known`, this only gives it a gradient.
Value unit_inverse(const Value& lower, DType type, const Value& known = {});

/// Gives the outputs and the next state, which is [key size, value size]. Here the factors of
/// [1, tokens] come as [tokens, 1].
///
/// With `transposed`, every tile comes and goes transposed. Each product's left operand is then the
/// result of another, and stays in registers, which suits a scan. With `precise`, the state also
/// gets what rounding takes from the updates, at the cost of one more product.
Values advance(const Recurrence& r, const Values& factors, const Value& q, const Value& k,
               const Value& v, const Value& state, bool transposed, bool precise = false);

}  // namespace kiln::kernels
