#include "kernels/recurrent/chunk.h"

namespace kiln::kernels {

namespace {

Value decay(const Recurrence& r, const Value& x) {
  return exp(cast(x, r.arithmetic()), math_for(r.in.v.dtype()));
}

}  // namespace

std::vector<Use> uses_in(const Recurrence& r, Factor square) {
  std::vector<Use> uses{{square == attends ? of_queries : of_own, true}, {of_updates, false}};
  if (!r.erases) uses.push_back({of_own, true});
  return uses;
}

Values scales_of(const Recurrence& r, const Value& q, const Value& k) {
  return {transpose(r.inverse_norm(q)) * cast(r.scale, r.arithmetic()),
          transpose(r.inverse_norm(k))};
}

Values vectors_of(const Recurrence& r, const Values& inputs) {
  const Value &of_q = inputs[0], &of_k = inputs[1], &g = inputs[2], &beta = inputs[3];
  // Decays are differences of running sums, which a huge term would rob of their digits. Nothing
  // is left of the state at this floor anyway.
  const Value steps = size_of(r.in.v.dtype()) == 2 ? maximum(g, -40) : maximum(cast(g, f64), -750);
  const Value so_far = cumsum(steps, 1), total = sum(steps, 1, keep_dims);
  const Value columns = of_k * beta;
  // A decay between tokens is a row's scale over a column's. Through this zero, those scales carry
  // its gradient, which saves each square two sums.
  const Value zero = cast(so_far - stop_gradient(so_far), r.arithmetic());
  Values all{so_far, columns * (1 - zero), of_q * (1 + zero),
             r.erases ? of_k * (1 + zero) : inputs[4]};
  all.insert(all.end(),
             {decay(r, so_far) * of_q, decay(r, total - so_far) * columns, decay(r, total)});
  if (r.erases) all.push_back(decay(r, so_far) * of_k);
  return all;
}

Value square_of(const Recurrence& r, Factor square, const Values& logs, const Values& terms,
                const Value& pairs) {
  const Value row = iota(pairs.shape(), 0), column = iota(pairs.shape(), 1);
  const auto term = [&](int i) { return cast(terms[i], r.arithmetic()); };
  const Value is_seen = square == attends ? row >= column : row > column;
  const Value weights = where(is_seen, decay(r, logs[0] - logs[1]), 0) * pairs * term(0) * term(1);
  return r.erases ? weights : weights + where(row == column, term(2), 0);
}

// Each round joins the inverses of pairs of diagonal blocks. The shorter series of powers would
// cancel badly where keys repeat.
Value unit_inverse(const Value& lower, DType type, const Value& known) {
  const auto rule = [=](const Value& grad, const Values&, const Value&) {
    return Values{-mma(transpose(known), cast(mma(cast(grad, type), transpose(known)), type))};
  };
  if (known.defined())
    return custom_gradient([&](const Values&) { return widen(known); }, {lower}, rule);

  // A stable recurrence keeps these entries near 1, so f16 has the range, and more bits than bf16.
  const auto narrow = [&](const Value& x) { return cast(x, type == bf16 ? f16 : type); };
  const Value row = iota(lower.shape(), 0), column = iota(lower.shape(), 1),
              negated = narrow(-lower);
  Value t = where(row == column, 1, where((row ^ 1) == column, -lower, 0));
  for (int level = 1; 1 << level < lower.dim(0); ++level) {
    const Value joins = where((row >> level ^ 1) == column >> level, mma(narrow(t), negated), 0);
    t = mma(narrow(joins), narrow(t), t);
  }
  return t;
}

Values advance(const Recurrence& r, const Values& factors, const Value& q, const Value& k,
               const Value& v, const Value& state, bool transposed, bool precise) {
  const auto product = [&](const Value& a, const Value& b, const auto&... total) {
    const Value narrow = cast(b, a.dtype());
    return transposed ? mma(narrow, a, total...) : mma(a, narrow, total...);
  };
  const Value updates =
      r.erases ? product(factors[solves], widen(v) - product(k, state) * factors[erases]) : v;
  const Value out = product(factors[attends], updates, product(q, state) * factors[reads]);
  const Value written = widen(updates) * factors[writes];
  const Value next = product(transpose(k), written, widen(state) * factors[keeps]);
  // The delta rule's updates have greater errors from their own products.
  if (!precise || r.erases || size_of(k.dtype()) > 2) return {out, next};
  return {out, product(transpose(k), written - widen(cast(written, k.dtype())), next)};
}

}  // namespace kiln::kernels
