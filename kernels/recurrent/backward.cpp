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

/// What `advance` is differentiated from, and into.
struct Saved {
  SavedFactors factors, of_factors;
  Tensor grad, states, of_states, of_keys, dv;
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
    const Values own = s.factors.read(at, Form::plain);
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
      if (wanted(3 + i)) s.of_factors.write(i, at, totals[i], Form::plain);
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

/// Differentiates `factors_of` for each head, and then `pairs_of`.
void through_factors(const Tiles& t, const Tensor& inverses, const SavedFactors& of_factors,
                     const Tensor& of_keys, const Recurrence::Tensors& to) {
  const Recurrence& r = t.r;
  const Tensor by_solves = r.erases ? t.for_slots({2, t.size}, r.arithmetic()) : Tensor();
  launch(options_for(t), [&] {
    const Place first = t.place(block(1), block(0));
    // Registers are short. So the pairs are found again for each use, and `solves` has a loop of
    // its own, which leaves its part of the gates' gradients in `by_solves`.
    const auto pairs = [&] {
      return vjp([&](const Values& x) { return pairs_of(r, x[0], x[1]); },
                 t.queries_and_keys(first));
    };
    std::vector<Var> totals = totals_like(pairs().results, r.arithmetic());
    const auto pull = [&](const Place& at, const Values& given) {
      Values inputs = t.gates(at);
      const Values shared = pairs().results;
      inputs.insert(inputs.end(), shared.begin(), shared.end());
      const auto function = [&](const Values& x) {
        Values all = factors_of(r, {x.begin() + 3, x.end()}, x[0], x[1], x[2]);
        if (r.erases)
          all[solves] = unit_inverse(all[solves], t.type, load(t.square(inverses, at))) * x[1];
        return all;
      };
      Values found = vjp(function, inputs).pullback(given);
      // Only `solves` depends on k k'.
      for (size_t i = 0; i < totals.size(); ++i)
        if (i != 1 || (r.erases && given[solves].defined())) totals[i] += found[3 + i];
      return found;
    };
    const auto part = [&](const Place& at, int i) {
      return by_solves.tile({1, t.size}, {at.slot(), at.head, i, 0});
    };
    const Value heads = first.count(r.heads_in_group());
    if (r.erases) {
      for (Value h : range(heads)) {
        const Place at = first.with_head(h);
        Values given(solves);
        given.push_back(load(of_factors.tile(solves, at)));
        const Values found = pull(at, given);
        for (const int i : {0, 1}) store(part(at, i), found[i]);
      }
    }
    for (Value h : range(heads)) {
      const Place at = first.with_head(h);
      Values given = of_factors.read(at);
      if (r.erases) given.pop_back(), given.emplace_back();
      const Values found = pull(at, given);
      const std::array gates{to.g, to.beta, to.skip};
      for (int i = 0; i < std::ssize(gates); ++i)
        if (gates[i].defined())
          store(t.gate(gates[i], at),
                cast(r.erases ? found[i] + load(part(at, i)) : found[i], gates[i].dtype()));
    }
    const Values found =
        pairs().pullback({totals[0], r.erases ? Value(totals[1]) : Value(), totals[2], totals[3]});
    for (const int i : {0, 1}) {
      const Tensor& gradient = i == 0 ? to.q : to.k;
      const Value total =
          found[i] + load(of_keys.tile({t.size, t.keys}, {block(1), block(0), i, 0}));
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
  const Tensor inverses = erases ? t.for_slots({t.size, t.size}, t.type) : Tensor();
  const SavedFactors factors = find_factors(t, inverses), of_factors(t);
  const Tensor states = t.for_slots({in.v.dim(3), t.keys}, t.type),
               of_states = workspace(states.shape(), t.type),
               of_keys =
                   workspace({t.sequences.slots(), in.k.dim(2), 2 * t.size, t.keys}, arithmetic());
  scan(t, factors, {}, {}, states);
  scan_back(t, factors, grad, of_final, gradients.initial, of_states);
  through_states(t, {factors, of_factors, grad, states, of_states, of_keys, gradients.v});
  through_factors(t, inverses, of_factors, of_keys, gradients);
}

}  // namespace kiln::kernels
