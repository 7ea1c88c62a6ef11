// The launches that go along a `Recurrence`'s sequences. All chunks find their factors at once,
// which leaves only a few products for each step of a scan.

#include "kernels/recurrent/tiles.h"

namespace kiln::kernels {
namespace {

/// Launches a scan of the states from `first` to `last`, which saves what it carries into each
/// chunk. Any of those three may be undefined.
void carry(const Tiles& t, const Tensor& first, const Tensor& last, const Tensor& saved,
           bool backward, const std::function<Value(const Place&, const Value&)>& next) {
  const Tensor& v = t.r.in.v;
  const Grid grid{cdiv(v.dim(3), t.size), v.dim(2), t.sequences.count()};
  // The delta rule's chain of products needs more registers than two blocks on an SM would have.
  // The backward scan needs nothing of the forward one before it, and each may leave SMs idle.
  launch({.grid = grid, .warps = 4, .occupancy = t.r.erases ? 1 : 0, .beside_previous = backward},
         [&] {
           const Sequences::Sequence sequence = t.sequences[block(2)];
           const auto own = [&](const Tensor& x, const Value& i) {
             return x.tile({t.size, t.keys}, {i, block(1), block(0), 0});
           };
           Var state = first.defined() ? cast(load(own(first, block(2))), t.r.arithmetic())
                                       : zeros({t.size, t.keys}, t.r.arithmetic());
           for (Value i : range(sequence.chunks)) {
             const Place at{sequence, backward ? sequence.chunks - 1 - i : i, block(1),
                            block(1) / t.r.heads_in_group()};
             if (saved.defined()) store(own(saved, at.slot()), cast(state, t.type));
             state = next(at, state);
           }
           if (last.defined()) store(own(last, block(2)), cast(state, last.dtype()));
         });
}

Values advance_transposed(const Tiles& t, const SavedFactors& factors, const Place& at,
                          const Value& v, const Value& state, bool precise = false) {
  const Values qk = t.queries_and_keys(at);
  return advance(t.r, factors.read(at, Form::transposed), transpose(qk[0]), transpose(qk[1]), v,
                 state, true, precise);
}

}  // namespace

SavedFactors find_factors(const Tiles& t, const Tensor& terms) {
  const SavedFactors saved(t);
  const Value group = t.r.heads_in_group(), bands = cdiv(group, t.band);
  // Beside a square, each thread would hold 16 elements of every vector. Here it has 4.
  launch({.grid = {t.r.in.k.dim(2) * bands, t.sequences.slots()}, .warps = 4}, [&] {
    const Place first = t.place(block(1), block(0) / bands);
    const Value band = block(0) % bands;
    const Values qk = t.queries_and_keys(first);
    const Values found = vectors_of(t.r, t.with_gates(scales_of(t.r, qk[0], qk[1]), first, band));
    std::vector<Tensor> to = saved.vectors(t, first, band, /*repeats=*/true);
    for (int i = 0; i < term_count; ++i)
      to.insert(to.begin() + i, t.rows(terms, i, first, band, t.size));
    for (size_t i = 0; i < to.size(); ++i) store(to[i], cast(found[i], to[i].dtype()));
  });
  // Heads share their pairs if there are registers to keep those, which the inverse does not leave.
  const Value shares = t.r.erases ? group : bands;
  const Grid grid{t.r.in.k.dim(2) * shares, t.sequences.slots()};
  launch({.grid = grid, .warps = 4, .occupancy = 3}, [&] {
    const Place first = t.place(block(1), block(0) / shares);
    const Values qk = t.queries_and_keys(first);
    const Value share = block(0) % shares, pairs = mma(qk[0], transpose(qk[1]));
    repeat(t.r.erases, cdiv(group - share, shares), [&](const Value& i) {
      const Place at = first.with_head(share + i * shares);
      const auto find = [&](Factor square, const Value& products) {
        return square_of(t.r, square, read_logs(t, terms, at), read_terms(t, terms, square, at),
                         products);
      };
      saved.write(attends, at, find(attends, pairs));
      if (t.r.erases)
        saved.write(solves, at, unit_inverse(find(solves, mma(qk[1], transpose(qk[1]))), t.type));
    });
  });
  return saved;
}

void scan(const Tiles& t, const SavedFactors& factors, const Tensor& out, const Tensor& final,
          const Tensor& states) {
  carry(t, t.r.in.initial, final, states, false, [&](const Place& at, const Value& state) {
    const Value v = transpose(load(t.value(t.r.in.v, at, t.size, block(0))));
    const Values next = advance_transposed(t, factors, at, v, state, out.defined());
    if (out.defined()) store(t.value(out, at, t.size, block(0)), transpose(cast(next[0], t.type)));
    return next[1];
  });
}

void scan_back(const Tiles& t, const SavedFactors& factors, const Tensor& grad,
               const Tensor& of_final, const Tensor& of_initial, const Tensor& of_states) {
  carry(t, of_final, of_initial, of_states, true, [&](const Place& at, const Value& later) {
    const Value given = transpose(load(t.value(grad, at, t.size, block(0))));
    if (!t.r.erases) {
      // It is the same recurrence, with the queries as keys, and as precise.
      Values swapped = factors.read(at, Form::transposed);
      std::swap(swapped[reads], swapped[writes]);
      const Value q = transpose(load(t.key(t.r.in.q, at)));
      return advance(t.r, swapped, q, q, given, later, true, true)[1];
    }
    // The state's gradient does not depend on the state or on v, so zeros stand in for them.
    const auto function = [&](const Values& state) {
      return advance_transposed(t, factors, at, zeros({t.size, t.size}, t.type), state[0]);
    };
    return vjp(function, {zeros_like(later)}).pullback({given, later})[0];
  });
}

void Recurrence::forward(const Tensor& out, const Tensor& final) const {
  const Tiles t(*this);
  scan(t, find_factors(t, for_terms(t, term_count)), out, final, {});
}

void Recurrence::step(const std::optional<Tensor>& indices, const Tensor& out) const {
  const Shape tile{32, key_tile()};
  launch({.grid = {cdiv(in.v.dim(3), tile[0]), in.v.dim(2), in.v.dim(0)}}, [&] {
    const Value b = block(2), h = block(1);
    const auto gate = [&](const Tensor& x) { return cast(load(x[b][0][h]), arithmetic()); };
    const auto key = [&](const Tensor& x) {
      const Value row = load(x.tile({1, tile[1]}, {b, 0, h / heads_in_group(), 0}));
      return widen(row) * inverse_norm(row);
    };
    const auto column = [&](const Tensor& x) {
      return x[b][0].transpose().tile({tile[0], 1}, {block(0), h});
    };
    const auto update = [&](const Tensor& states) {
      const Tensor own = states.tile(tile, {h, block(0), 0});
      const Value q = key(in.q), k = key(in.k), v = widen(load(column(in.v)));
      const Value old = cast(load(own), arithmetic()) * exp(gate(in.g));
      const Value state = old + gate(in.beta) * (erases ? v - sum(old * k, 1, keep_dims) : v) * k;
      store(own, cast(state, states.dtype()));
      const Value read = sum(state * q, 1, keep_dims) * cast(scale, arithmetic());
      store(column(out), cast(in.skip.defined() ? read + gate(in.skip) * v : read, out.dtype()));
    };
    with_state(in.initial, indices, b, update, [&] { store(column(out), 0); });
  });
}

}  // namespace kiln::kernels
