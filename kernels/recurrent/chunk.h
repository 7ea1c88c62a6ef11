#pragma once

#include "kernels/recurrent/recurrence.h"

// A `Recurrence` over one chunk of tokens, as products of tiles. These functions are
// differentiated.
namespace kiln::kernels {

/// What a chunk does that does not depend on its state, so that all chunks find it at once. A
/// token's error is its value less what the old state predicts, and its update, times beta, is what
/// it writes.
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

inline bool is_square(size_t factor) { return factor == attends || factor == solves; }

/// What the square factors are made of, for each token.
enum Term : uint8_t {
  log_decay,   ///< From the chunk's start.
  of_updates,  ///< A scale for each column.
  of_queries,  ///< A scale for each row of `attends`.
  of_own,      ///< The same for `solves`, or without that, what `attends` adds to its diagonal.
  term_count,
};
/// A term goes `down` a square's rows, as [tokens, 1], or else across its columns.
struct Use {
  Term term;
  bool down;
};
std::vector<Use> uses_in(const Recurrence& r, Factor square);

/// The [1, tokens] scales of q and k.
Values scales_of(const Recurrence& r, const Value& q, const Value& k);
/// Takes those scales, and then g, beta and `skip` as [heads, tokens]. Gives the terms, and then
/// the factors that are not square, with a row for each head.
Values vectors_of(const Recurrence& r, const Values& inputs);
/// Takes `log_decay` down and across, as constants; a tile for each of `uses_in`; and the products
/// of all pairs of tokens: q k' for `attends`, and k k' for `solves`. In place of `solves` it gives
/// the triangle whose `unit_inverse` that is.
Value square_of(const Recurrence& r, Factor square, const Values& logs, const Values& terms,
                const Value& pairs);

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
