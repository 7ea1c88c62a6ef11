// Scores are computed transposed, so that weights and their gradients are left operands, in
// registers. Three schedules share the keys and the work out among a block's warps.

#include "dsl/launch_early.h"
#include "kernels/attention/gradients.h"

namespace kiln::kernels::detail {
namespace {

/// One tile of queries, as it arrives.
struct Step {
  Tensor q() const { return stage[0]; }
  Tensor grad() const { return stage[1]; }
  Value level() const { return statistic(0); }
  Value mean() const { return statistic(1); }
  Value top() const { return statistic(2); }
  Value statistic(int which) const { return load(stage[2].tile({1, rows}, {which, 0})); }

  Stage stage;
  const Scoring& scoring;
  const Walk& walk;
  Value number, index;  ///< Of the walk's step, and of its tile.
  int64_t rows;
};

/// The grid's axes for the tiles of keys, the heads and the batch. As a rule a head's blocks run
/// together, to share its queries in L2. Where blocks are few, the first tiles of all heads start
/// first, since under a causal mask they take longest.
std::array<int, 3> grid_axes(const Backward& pass) {
  return pass.has_few_blocks && !pass.by_heads ? std::array{2, 0, 1} : std::array{0, 1, 2};
}

/// A block's keys and values, and the role that feeds it queries.
class KeyBlock {
 public:
  KeyBlock(const Backward& pass, int stages)
      : k(shared({pass.keys, pass.dq_size}, pass.type, "k")),
        v(shared({pass.keys, pass.p.value_size}, pass.type, "v")),
        pass_(pass),
        p_(pass.p),
        loaded_(1, 2, "k and v"),
        qs_(pipeline(stages, {shared({pass.rows, p_.key_size}, pass.type, "q"),
                              shared({pass.rows, p_.value_size}, pass.type, "grad"),
                              shared({3, pass.rows}, f32, "statistics")})) {
    const auto [tile, head, batch] = grid_axes(pass);
    const auto [index, key] =
        p_.locate(p_.options.key_starts, block(batch), block(tile), pass.keys);
    own_head_ = block(head);
    key_head_ = own_head_ / pass.parts.value_or(1);
    at_ = p_.sequence(index);
    first_key_ = key;
    is_refined_ = pass.is_refined();
    first_tile_ = pass.first_tile(at_);
  }

  void add_producer() const {
    role({.registers = pass_.warpgroups ? 24 : 0, .name = "producer"}, [&] {
      copy(p_.keys_of(p_.k, at_, key_head_, first_key_, {pass_.keys, pass_.dq_size}), k,
           loaded_[0]);
      copy(p_.keys_of(p_.v, at_, key_head_, first_key_, {pass_.keys, p_.value_size}), v,
           loaded_[0]);
      for_each_tile([&](const Scoring& scoring, const Walk& walk, const Value& number) {
        const Value i = walk.tile(number);
        const auto rows_of = [&](const Tensor& x, int64_t width) {
          return p_.queries_of(x, at_, scoring.head, i * pass_.rows, {pass_.rows, width});
        };
        const Stage stage = qs_.produce();
        copy(rows_of(p_.q, p_.key_size), stage[0]);
        copy(rows_of(pass_.grad, p_.value_size), stage[1]);
        copy(pass_.statistics.tile({3, pass_.rows},
                                   {at_.batch, scoring.head, first_tile_ + i, 0, 0}),
             stage[2]);
      });
    });
  }

  void for_each_step(const std::function<void(const Step&)>& body) const {
    loaded_[0].wait(0);
    for_each_tile([&](const Scoring& scoring, const Walk& walk, const Value& number) {
      const Value index = walk.tile(number);
      const Step step{qs_.consume(), scoring, walk, number, index, pass_.rows};
      body(step);
      step.stage.release();
    });
  }

  /// The weights and their derivatives, for the block's keys from `offset` on.
  std::pair<Value, Value> weigh(const Step& step, const Value& products,
                                const Value& offset = 0) const {
    const Shape shape = products.shape();
    const Value first = step.index * step.rows, query = first + iota(shape, 1);
    const Value key = first_key_ + offset + iota(shape, 0);
    const Value at_edge = step.scoring.misses_any(first, step.rows, first_key_ + offset, shape[0]);
    const Value level = step.level();
    const Value logits = Backward::below_tops(step.scoring.logits(products, query, key),
                                              is_refined_, [&] { return step.top(); });
    const Value weights = pass_.weights(
        step.scoring.masked(step.walk.masked(logits, step.number, key), query, key, at_edge),
        level);
    return {weights, pass_.derivatives(step.scoring, products, query, key, weights)};
  }

  /// Half of the gradient of a tile of queries.
  Tensor dq_of(const Value& head, const Value& tile, const Value& half) const {
    return pass_.dq_acc.tile({pass_.dq_lines() / 2, 128},
                             {at_.batch, head, 2 * (first_tile_ + tile) + half, 0});
  }

  void store_gradient(const Tensor& to, const Value& acc, const Tensor& staging,
                      const Value& offset = 0) const {
    store(staging, cast(acc, pass_.type));
    copy(staging, p_.keys_of(to, at_, own_head_, first_key_ + offset, acc.shape()));
  }

  const Tensor k, v;

 private:
  void for_each_tile(
      const std::function<void(const Scoring&, const Walk&, const Value&)>& body) const {
    const Value group = p_.q.dim(1) / maximum(p_.k.dim(1), 1);
    for (Value head : pass_.by_heads ? range(own_head_, own_head_ + 1)
                                     : range(key_head_ * group, (key_head_ + 1) * group)) {
      const Scoring scoring{p_.options, at_, head};
      const Walk walk = pass_.by_keys.walk(scoring, first_key_, pass_.rows,
                                           scoring.query_tiles(first_key_, pass_.keys, pass_.rows));
      const auto [begin, end] = walk.steps;
      // The parts take a head's tiles in turn, and each head starts with another part.
      const bool in_turn = pass_.parts && !pass_.by_heads;
      const Value parts = in_turn ? *pass_.parts : Value(1);
      for (Value i : range(in_turn ? begin + (own_head_ + head) % parts : begin, end, parts))
        body(scoring, walk, i);
    }
  }

  const Backward& pass_;
  const Problem& p_;
  Barriers loaded_;
  Pipeline qs_;
  Sequence at_;
  Value key_head_, own_head_;  ///< The latter counts parts too.
  Value first_key_, first_tile_, is_refined_;
};

/// For every target and type.
void all_together(const Backward& pass, const Tensor& dk, const Tensor& dv) {
  const KeyBlock own(pass, pass.type == f32 || pass.p.key_size + pass.p.value_size > 512 ? 1 : 2);
  own.add_producer();
  role({.name = "consumer"}, [&] {
    Var key_acc = zeros({pass.keys, pass.p.key_size}, f32);
    Var value_acc = zeros({pass.keys, pass.p.value_size}, f32);
    // Where warps share a row, an operand has to go through shared memory.
    const auto operand = [&](const Value& x) -> MmaOperand {
      if (pass.keys == 64 && pass.type != f32) return cast(x, pass.type);
      const Tensor held = shared(x.shape(), pass.type, "operand");
      store(held, cast(x, pass.type));
      return held;
    };
    own.for_each_step([&](const Step& step) {
      const auto [weights, derivatives] = own.weigh(step, mma(own.k, step.q().transpose()));
      const Value weight_grads = mma(own.v, step.grad().transpose());
      const MmaOperand gradients = operand(derivatives * (weight_grads - step.mean()));
      value_acc = mma(operand(weights), step.grad(), value_acc);
      key_acc = mma(gradients, step.q(), key_acc);
    });
    own.store_gradient(dv, value_acc, own.v);
    own.store_gradient(dk, key_acc * *pass.p.options.scale, own.k);
  });
}

/// Two warpgroups have 64 keys each. Each computes half of the gradient of q, from both halves of
/// the scores'. It does so one step late, so that the two can run out of step, with one's softmax
/// beside the other's products. A step of zeros comes before the first.
void split_by_keys(const Backward& pass, const Tensor& dk, const Tensor& dv) {
  const int64_t d = pass.p.key_size, e = pass.p.value_size, rows = pass.rows;
  const bool is_cramped = rows == 128 || pass.p.options.score;
  const KeyBlock own(pass, rows == 128 ? 2 : 3);
  const std::optional<Pipeline> handed =
      pass.adds ? std::optional(pipeline(2, {shared({128, rows}, pass.type, "score gradients")}))
                : std::nullopt;
  const Barriers done(1, 8, "done with k");
  own.add_producer();
  role({.registers = 240, .copies = 2, .name = "consumer"}, [&] {
    const Value me = role_copy();
    const Tensor k = own.k.tile({64, d}, {me, 0}), v = own.v.tile({64, e}, {me, 0});
    const Tensor staged = pass.adds ? shared({pass.dq_lines() / 2, 128}, f32, "dq") : Tensor();
    Var key_acc = zeros({64, d}, f32), value_acc = zeros({64, e}, f32);
    Var adding = nothing_pending(), old_head = pass.p.q.dim(1), old_tile = 0;
    const auto hand_over = [&](const Value& gradients) {
      const Stage slot = handed->produce();
      store(slot[0].tile({64, rows}, {me, 0}), gradients);
      slot.commit();
    };
    const auto start_query_acc = [&] {
      const Stage slot = handed->consume();
      const Value pending =
          rows == 128
              ? mma_async(slot[0].tile({128, 64}, {0, me}).transpose(), own.k, 0)
              : mma_async(slot[0].transpose(), own.k.tile({128, pass.dq_size / 2}, {0, me}), 0);
      slot.release_after(pending);
      return pending;
    };
    const auto add_query_acc = [&](const Value& pending) {
      const Value lines = Backward::as_lines(wait(pending));
      wait(adding);
      store(staged, lines);
      adding = copy(staged, own.dq_of(old_head, old_tile, me), {.add = true});
    };
    if (pass.adds) hand_over(zeros({64, rows}, pass.type));
    own.for_each_step([&](const Step& step) {
      const Value pending_products = mma_async(k, step.q().transpose(), 0);
      const Value pending_slopes = mma_async(v, step.grad().transpose(), 0);
      const auto [exact, derivatives] = own.weigh(step, wait(pending_products), me * 64);
      const Value weight_grads = wait(pending_slopes);
      const Value gradients = cast(derivatives * (weight_grads - step.mean()), pass.type);
      const Value weights = cast(exact, pass.type);
      // Handing over beside the products is faster, where there are registers for it.
      if (pass.adds && is_cramped) hand_over(gradients);
      const Value query_acc = pass.adds ? start_query_acc() : Value();
      value_acc = mma_async(weights, step.grad(), value_acc);
      key_acc = mma_async(gradients, step.q(), key_acc);
      if (pass.adds && !is_cramped) hand_over(gradients);
      if (pass.adds) add_query_acc(query_acc);
      old_head = step.scoring.head, old_tile = step.index;
      key_acc = wait(key_acc);
      value_acc = wait(value_acc);
    });
    const Value last = pass.adds ? start_query_acc() : Value();
    own.store_gradient(dv, value_acc, v, me * 64);
    if (pass.adds) add_query_acc(last);
    done[0].arrive();
    done[0].wait(0);
    own.store_gradient(dk, key_acc * *pass.p.options.scale, k, me * 64);
  });
}

/// With wide heads, one gradient of 64 keys fills a warpgroup's registers. So one warpgroup finds
/// the weights and the gradient of v, and hands the derivatives to another, which finds that of k.
void split_by_gradient(const Backward& pass, const Tensor& dk, const Tensor& dv) {
  const int64_t d = pass.p.key_size;
  const KeyBlock own(pass, 2);
  const Pipeline handed = pipeline(1, {shared({32, 128}, f32, "derivatives")});
  const Barriers done(1, 8, "done with k");
  own.add_producer();
  role({.registers = 240, .name = "values"}, [&] {
    Var acc = zeros({64, pass.p.value_size}, f32);
    own.for_each_step([&](const Step& step) {
      const auto [weights, derivatives] = own.weigh(step, mma(own.k, step.q().transpose()));
      const Stage slot = handed.produce();
      store(slot[0], Backward::as_lines(derivatives));
      slot.commit();
      acc = mma(cast(weights, pass.type), step.grad(), acc);
    });
    done[0].arrive();
    done[0].wait(0);
    own.store_gradient(dv, acc, own.v);
  });
  role({.registers = 240, .name = "keys"}, [&] {
    Var acc = zeros({64, d}, f32);
    own.for_each_step([&](const Step& step) {
      const Value weight_grads = mma(own.v, step.grad().transpose());
      const Stage slot = handed.consume();
      const Value derivatives = pass.from_lines(load(slot[0]));
      slot.release();
      const Value gradients = cast(derivatives * (weight_grads - step.mean()), pass.type);
      acc = mma(gradients, step.q(), acc);
    });
    done[0].arrive();
    done[0].wait(0);
    own.store_gradient(dk, acc * *pass.p.options.scale, own.k);
  });
}

}  // namespace

void find_key_gradients(const Backward& pass, const Tensor& dk, const Tensor& dv) {
  const Tensor& k = pass.p.k;
  const auto schedule = !pass.warpgroups   ? all_together
                        : pass.keys == 128 ? split_by_keys
                                           : split_by_gradient;
  Grid grid;
  const auto [tile, head, batch] = grid_axes(pass);
  grid.extents[tile] = pass.p.tile_count(k, pass.keys);
  grid.extents[head] = dk.dim(1), grid.extents[batch] = k.dim(0);
  launch_early({.grid = grid}, [&] { schedule(pass, dk, dv); });
}

}  // namespace kiln::kernels::detail
