#include "kernels/recurrent/chunk.h"

namespace kiln::kernels {

Values pairs_of(const Recurrence& r, const Value& q, const Value& k) {
  return {mma(q, transpose(k)), mma(k, transpose(k)),
          r.inverse_norm(q) * cast(r.scale, r.arithmetic()), r.inverse_norm(k)};
}

Values factors_of(const Recurrence& r, const Values& pairs, const Value& g, const Value& beta,
                  const Value& skip) {
  const DType type = r.in.v.dtype();
  const Value &qk = pairs[0], &kk = pairs[1], &of_q = pairs[2], &of_k = pairs[3];
  const Value row = iota(qk.shape(), 0), column = iota(qk.shape(), 1);
  // Decays are differences of running sums, which a huge term would rob of their digits. Nothing
  // is left of the state at this floor anyway.
  const Value steps = size_of(type) == 2 ? maximum(g, -40) : maximum(cast(g, f64), -750);
  const Value so_far = cumsum(steps, 1), total = sum(steps, 1, keep_dims);
  const auto decay = [&](const Value& x) { return exp(cast(x, r.arithmetic()), math_for(type)); };

  const Value of_update = r.erases ? transpose(of_k) : transpose(of_k) * beta;
  const Value between = where(row >= column, decay(transpose(so_far) - so_far), 0) * of_update;
  const Value weights = qk * between * of_q;
  Values factors{decay(so_far) * transpose(of_q), decay(total - so_far) * of_update, decay(total),
                 cast(r.erases ? weights : weights + where(row == column, skip, 0), type)};
  if (!r.erases) return factors;
  factors.insert(factors.end(), {decay(so_far) * of_update,
                                 where(row > column, kk * between * (of_k * transpose(beta)), 0)});
  return factors;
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
