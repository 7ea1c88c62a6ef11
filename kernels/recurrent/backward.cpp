// The backward pass of a `Recurrence`. Two scans save the state before each chunk, and its gradient
// after. Each chunk then has all that it needs for `vjp`, apart from the others.

#include "kernels/recurrent/tiles.h"

namespace kiln::kernels {
namespace {

std::vector<Var> totals_like(const Values& values, DType type) {
  std::vector<Var> totals;
  for (const Value& value : values) totals.emplace_back(zeros(value.shape(), type));
  return totals;
}

/// A block for each chunk and key head. Beside tensor memory's products, a producer would leave too
/// few registers.
LaunchOptions options_for(const Tiles& t) {
  return {.grid = {t.r.in.k.dim(2), t.sequences.slots()},
          .warps = 8,
          .stages = target().tensor_memory ? 1 : 0};
}

/// What the chunks are differentiated from, and into.
struct Saved {
  SavedFactors factors, of_factors;
  Tensor terms, grad, states, of_states, of_keys, dv;
};

/// Differentiates `advance` for all the heads that share a chunk's keys, so that their parts of the
/// gradients of q and k need no atomics. It finds the gradients of the `wanted` inputs: q, k, v and
/// then the factors.
void through_heads(const Tiles& t, const Saved& s, const Place& first, const Values& qk,
                   const std::function<bool(size_t)>& wanted) {
  const Recurrence& r = t.r;
  const int64_t rows = t.size, size = specialize(r.in.v.dim(3));
  std::vector<Var> dqk = totals_like(qk, r.arithmetic());
  for (Value h : range(first.count(r.heads_in_group()))) {
    const Place at = first.with_head(h);
    const Values own = s.factors.read(at);
    std::vector<Var> totals = totals_like(own, r.arithmetic());
    repeat(size <= rows, cdiv(size, rows), [&](const Value& part) {
      const auto state = [&](const Tensor& x) {
        return transpose(load(x.tile({rows, t.keys}, {at.slot(), at.head, part, 0})));
      };
      const Value before = state(s.states), of_after = state(s.of_states);
      const auto values = [&](const Tensor& x) { return load(t.value(x, at, rows, part)); };
      Values inputs{qk[0], qk[1], values(r.in.v)};
      inputs.insert(inputs.end(), own.begin(), own.end());
      const auto function = [&](const Values& x) {
        Values results = advance(r, {x.begin() + 3, x.end()}, x[0], x[1], x[2], before, false);
        // As results, these take the totals as gradients, which products add to directly.
        results.insert(results.end(), x.begin(), x.end());
        return results;
      };
      Values given{values(s.grad), of_after, dqk[0], dqk[1], {}};
      given.insert(given.end(), totals.begin(), totals.end());
      const Values found = vjp(function, inputs).pullback(given);
      for (const int i : {0, 1})
        if (wanted(i)) dqk[i] = found[i];
      if (s.dv.defined() && wanted(2)) store(t.value(s.dv, at, rows, part), cast(found[2], t.type));
      for (size_t i = 0; i < totals.size(); ++i)
        if (wanted(3 + i)) totals[i] = found[3 + i];
    });
    for (size_t i = 0; i < totals.size(); ++i)
      if (wanted(3 + i)) s.of_factors.write(i, at, totals[i]);
  }
  for (const int i : {0, 1})
    if (wanted(i)) store(s.of_keys.tile({t.size, t.keys}, {block(1), block(0), i, 0}), dqk[i]);
}

void through_states(const Tiles& t, const Saved& saved) {
  using Wanted = std::function<bool(size_t)>;
  const auto find = [&](const std::vector<Wanted>& passes) {
    launch(options_for(t), [&] {
      const Place first = t.place(block(1), block(0));
      const Values qk = t.queries_and_keys(first);
      for (const Wanted& wanted : passes) through_heads(t, saved, first, qk, wanted);
    });
  };
  if (!t.r.erases) return find({[](size_t) { return true; }});
  // All of the delta rule's gradients at once would spill, so those of the outputs' terms go first.
  // Where tensor cores read shared memory, q and k stay there for the rest, which then find most of
  // their operands in L2. Elsewhere the rest have no registers for `keeps`.
  const bool together = target().wgmma;
  const Wanted early = [=](size_t i) {
    return i == 0 || i == 3 + reads || i == 3 + attends || (i == 3 + keeps && !together);
  };
  if (together) return find({early, std::not_fn(early)});
  find({early});
  find({std::not_fn(early)});
}

/// The gradients of what a square is made of.
struct OfSquare {
  Factor square;
  Tensor uses;   ///< A row for each of `uses_in`.
  Tensor pairs;  ///< Summed over a group's heads.
};

Value pairs_for(Factor square, const Values& qk) {
  return mma(qk[square == attends ? 0 : 1], transpose(qk[1]));
}

OfSquare through_square(const Tiles& t, const Saved& s, Factor square) {
  const std::vector<Use> uses = uses_in(t.r, square);
  OfSquare of{square, for_terms(t, static_cast<int>(uses.size())),
              workspace({t.sequences.slots(), t.r.in.k.dim(2), t.size, t.size}, t.type)};
  // Sums down columns wait at barriers, which other blocks on the SM hide.
  LaunchOptions options = options_for(t);
  options.warps = 4, options.occupancy = 2;
  launch(options, [&] {
    const Place first = t.place(block(1), block(0));
    const Value pairs = pairs_for(square, t.queries_and_keys(first));
    Var total = zeros_like(pairs);
    for (Value h : range(first.count(t.r.heads_in_group()))) {
      const Place at = first.with_head(h);
      Values inputs = read_terms(t, s.terms, square, at);
      inputs.push_back(pairs);
      const auto function = [&](const Values& x) -> Values {
        const Value found = square_of(t.r, square, read_logs(t, s.terms, at), x, x.back());
        if (square == attends) return {found};
        return {unit_inverse(found, t.type, load(s.factors.tile(solves, at)))};
      };
      const Values found = vjp(function, inputs).pullback({load(s.of_factors.tile(square, at))});
      total += found.back();
      for (int i = 0; i < std::ssize(uses); ++i)
        store(t.term(of.uses, i, at, uses[i].down), found[i]);
    }
    store(of.pairs[block(1)][block(0)].tile(pairs.shape(), {0, 0}), cast(total, t.type));
  });
  return of;
}

/// Differentiates `vectors_of` for a group of heads, and gives the gradients of the `scales`.
Values through_vectors(const Tiles& t, const Saved& s, const std::vector<OfSquare>& squares,
                       const Place& first, const Values& scales, const Recurrence::Tensors& to) {
  std::vector<Var> totals = totals_like(scales, t.r.arithmetic());
  for (Value band : range(first.count(cdiv(t.r.heads_in_group(), t.band)))) {
    Values given(term_count);
    for (const OfSquare& of : squares) {
      for (int row = 0; const Use& use : uses_in(t.r, of.square)) {
        const Value part = load(t.rows(of.uses, row++, first, band, t.size));
        given[use.term] = given[use.term].defined() ? given[use.term] + part : part;
      }
    }
    for (const Tensor& x : s.of_factors.vectors(t, first, band)) given.push_back(load(x));
    const auto function = [&](const Values& x) { return vectors_of(t.r, x); };
    const Values found = vjp(function, t.with_gates(scales, first, band)).pullback(given);
    for (const int i : {0, 1}) totals[i] += found[i];
    const std::array gates{to.g, to.beta, to.skip};
    for (int i = 0; i < std::ssize(gates); ++i)
      if (gates[i].defined())
        store(t.gate(gates[i], first, band), cast(found[2 + i], gates[i].dtype()));
  }
  return {totals[0], totals[1]};
}

void through_factors(const Tiles& t, const Saved& s, const Recurrence::Tensors& to) {
  std::vector<OfSquare> squares{through_square(t, s, attends)};
  if (t.r.erases) squares.push_back(through_square(t, s, solves));
  launch({.grid = options_for(t).grid, .warps = 8, .stages = 1}, [&] {
    const Place first = t.place(block(1), block(0));
    const auto scales = [&](const Values& x) { return scales_of(t.r, x[0], x[1]); };
    Values given = through_vectors(t, s, squares, first, scales(t.queries_and_keys(first)), to);
    for (const OfSquare& of : squares)
      given.push_back(load(of.pairs.tile({t.size, t.size}, {block(1), block(0), 0, 0})));
    const auto function = [&](const Values& x) {
      Values all = scales(x);
      for (const OfSquare& of : squares) all.push_back(pairs_for(of.square, x));
      return all;
    };
    // One at a time, since both gradients together would spill.
    for (const int i : {0, 1}) {
      const Values found = vjp(function, t.queries_and_keys(first)).pullback(given);
      const Tensor& gradient = i == 0 ? to.q : to.k;
      const Value total =
          found[i] + load(s.of_keys.tile({t.size, t.keys}, {block(1), block(0), i, 0}));
      if (gradient.defined()) store(t.key(gradient, first), cast(total, t.type));
    }
  });
}

}  // namespace

void Recurrence::backward(const Tensor& grad, const Tensor& of_final,
                          const Tensors& gradients) const {
  require(grad.dtype() == in.v.dtype(), "grad must have the output's type");
  require_shape(grad, in.v.shape(), "grad must have the output's shape");
  const Tiles t(*this);
  const Tensor terms = for_terms(t, term_count);
  const SavedFactors factors = find_factors(t, terms), of_factors(t);
  const Tensor states = t.for_slots({in.v.dim(3), t.keys}, t.type),
               of_states = workspace(states.shape(), t.type),
               of_keys =
                   workspace({t.sequences.slots(), in.k.dim(2), 2 * t.size, t.keys}, arithmetic());
  scan(t, factors, {}, {}, states);
  scan_back(t, factors, grad, of_final, gradients.initial, of_states);
  const Saved saved{factors, of_factors, terms, grad, states, of_states, of_keys, gradients.v};
  through_states(t, saved);
  through_factors(t, saved, gradients);
}

}  // namespace kiln::kernels
