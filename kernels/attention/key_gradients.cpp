// Scores are computed transposed, so that weights and their gradients are left operands, in
// registers.

#include "dsl/launch_early.h"
#include "kernels/attention/key_block.h"

namespace kiln::kernels::detail {
namespace {

/// The grid's axes for the tiles of keys, the heads and the batch. As a rule a head's blocks run
/// together, to share its queries in L2. Where blocks are few, the first tiles of all heads start
/// first, since under a causal mask they take longest.
std::array<int, 3> grid_axes(const Backward& pass) {
  return pass.has_few_blocks && !pass.by_heads ? std::array{2, 0, 1} : std::array{0, 1, 2};
}

/// For every target and type. The compiler makes the schedule.
void through_queries(const KeyBlock& own, const Tensor& dk, const Tensor& dv) {
  const Backward& pass = own.pass;
  const Problem& p = pass.p;
  // Hopper comes here with wide heads. One gradient then fills a warpgroup's registers, so that of
  // k gets its own.
  const auto for_keys = [&](const Value& x) { return pass.warpgroups ? in_role(1, x) : x; };
  const Value k = load(own.of(p.k, p.key_size)), v = load(own.of(p.v, p.value_size));
  Var key_acc = zeros(k.shape(), f32), value_acc = zeros(v.shape(), f32);
  own.for_each_tile([&](const KeyBlock::Step& step) {
    const Value statistics = load(own.statistics(step));
    const Value q = load(own.rows_of(p.q, step, p.key_size));
    const Value grad = load(own.rows_of(pass.grad, step, p.value_size));
    const auto statistic = [&](int which) { return slice(statistics, 0, which, 1); };
    const auto [weights, derivatives] = own.weigh(step, mma(k, transpose(q)), statistic);
    const Value centred = for_keys(mma(v, transpose(grad))) - statistic(1);
    const Value gradients = cast(centred * derivatives, pass.type);
    value_acc = mma(cast(weights, pass.type), grad, value_acc);
    key_acc = for_keys(mma(gradients, q, key_acc));
  });
  store(own.result(dv, p.value_size), cast(value_acc, pass.type));
  store(own.result(dk, p.key_size), cast(key_acc * *p.options.scale, pass.type));
}

}  // namespace

KeyBlock::KeyBlock(const Backward& backward) : pass(backward) {
  const Problem& p = pass.p;
  const auto [tile, head, batch] = grid_axes(pass);
  const auto [index, key] = p.locate(p.options.key_starts, block(batch), block(tile), pass.keys);
  own_head_ = block(head);
  key_head_ = own_head_ / pass.parts.value_or(1);
  at = p.sequence(index);
  first_key_ = key;
  is_refined_ = pass.is_refined();
  first_tile = pass.first_tile(at);
}

Tensor KeyBlock::of(const Tensor& x, int64_t width) const {
  return pass.p.keys_of(x, at, key_head_, first_key_, {pass.keys, width});
}

Tensor KeyBlock::result(const Tensor& x, int64_t width) const {
  return pass.p.keys_of(x, at, own_head_, first_key_, {pass.keys, width});
}

Tensor KeyBlock::rows_of(const Tensor& x, const Step& step, int64_t width) const {
  return pass.p.queries_of(x, at, step.scoring.head, step.index * pass.rows, {pass.rows, width});
}

Tensor KeyBlock::statistics(const Step& step) const {
  return pass.statistics.tile({3, pass.rows},
                              {at.batch, step.scoring.head, first_tile + step.index, 0, 0});
}

void KeyBlock::for_each_tile(const std::function<void(const Step&)>& body) const {
  const Problem& p = pass.p;
  const Value group = p.q.dim(1) / maximum(p.k.dim(1), 1);
  for (Value head : pass.by_heads ? range(own_head_, own_head_ + 1)
                                  : range(key_head_ * group, (key_head_ + 1) * group)) {
    const Scoring scoring{p.options, at, head};
    const Walk walk = pass.by_keys.walk(scoring, first_key_, pass.rows,
                                        scoring.query_tiles(first_key_, pass.keys, pass.rows));
    const auto [begin, end] = walk.steps;
    // The parts take a head's tiles in turn, and each head starts with another part.
    const bool in_turn = pass.parts && !pass.by_heads;
    const Value parts = in_turn ? *pass.parts : Value(1);
    for (Value i : range(in_turn ? begin + (own_head_ + head) % parts : begin, end, parts))
      body({scoring, walk, i, walk.tile(i)});
  }
}

std::pair<Value, Value> KeyBlock::weigh(const Step& step, const Value& products,
                                        const std::function<Value(int)>& statistic,
                                        const Value& offset) const {
  const Shape shape = products.shape();
  const Value first = step.index * pass.rows, query = first + iota(shape, 1);
  const Value key = first_key_ + offset + iota(shape, 0);
  const Value at_edge = step.scoring.misses_any(first, pass.rows, first_key_ + offset, shape[0]);
  const Value level = statistic(0);
  const Value logits = Backward::below_tops(step.scoring.logits(products, query, key), is_refined_,
                                            [&] { return statistic(2); });
  const Value weights = pass.weights(
      step.scoring.masked(step.walk.masked(logits, step.number, key), query, key, at_edge), level);
  return {weights, pass.derivatives(step.scoring, products, query, key, weights)};
}

void find_key_gradients(const Backward& pass, const Tensor& dk, const Tensor& dv) {
  const Tensor& k = pass.p.k;
  Grid grid;
  const auto [tile, head, batch] = grid_axes(pass);
  grid.extents[tile] = pass.p.tile_count(k, pass.keys);
  grid.extents[head] = dk.dim(1), grid.extents[batch] = k.dim(0);
  if (pass.warpgroups && pass.keys == 128)
    return launch_early({.grid = grid}, [&] { find_by_warpgroups(KeyBlock(pass), dk, dv); });
  // Small tiles leave room for more blocks on an SM, unless they take more than two stages.
  const int stages = pass.has_large_tiles || pass.keys < 32 ? 0 : 2;
  const int64_t bytes = (pass.p.key_size + pass.p.value_size) * size_of(pass.type);
  const int occupancy = !target().register_budgets && bytes <= 256 ? 2 : 0;
  launch_early({grid, pass.keys == 128 ? 8 : 4, 1, occupancy, stages},
               [&] { through_queries(KeyBlock(pass), dk, dv); });
}

}  // namespace kiln::kernels::detail
