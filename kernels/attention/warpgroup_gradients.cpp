// Two warpgroups have 64 keys each. If the pass `adds`, each computes half of the gradient of q,
// from both halves of the scores'. It does so one step late, so that the two can run out of step,
// with one's softmax beside the other's products. A step of zeros comes before the first.

#include "kernels/attention/key_block.h"

namespace kiln::kernels::detail {

void find_by_warpgroups(const KeyBlock& own, const Tensor& dk, const Tensor& dv) {
  const Backward& pass = own.pass;
  const Problem& p = pass.p;
  const int64_t d = p.key_size, e = p.value_size, rows = pass.rows;
  const bool is_cramped = rows == 128 || p.options.score;
  const bool loads_early =
      !is_cramped && !p.options.blocks && !p.options.keys && !p.options.reach_left;
  const Tensor keys = shared({pass.keys, pass.dq_size}, pass.type, "k");
  const Tensor values = shared({pass.keys, e}, pass.type, "v");
  const Barriers loaded(1, 2, "k and v");
  const Pipeline qs = pipeline(
      rows == 128 ? 2 : 3, {shared({rows, d}, pass.type, "q"), shared({rows, e}, pass.type, "grad"),
                            shared({3, rows}, f32, "statistics")});
  std::optional<Pipeline> handed;
  if (pass.adds) handed = pipeline(2, {shared({128, rows}, pass.type, "score gradients")});
  const Barriers done(1, 8, "done with k");

  role({.registers = 24, .name = "producer"}, [&] {
    copy(own.of(p.k, pass.dq_size), keys, loaded[0]);
    copy(own.of(p.v, e), values, loaded[0]);
    own.for_each_tile([&](const KeyBlock::Step& step) {
      const Stage stage = qs.produce();
      copy(own.rows_of(p.q, step, d), stage[0]);
      copy(own.rows_of(pass.grad, step, e), stage[1]);
      copy(own.statistics(step), stage[2]);
    });
  });

  role({.registers = 240, .copies = 2, .name = "consumer"}, [&] {
    const Value me = role_copy();
    const Tensor k = keys.tile({64, d}, {me, 0}), v = values.tile({64, e}, {me, 0});
    const Tensor staged = pass.adds ? shared({pass.dq_lines() / 2, 128}, f32, "dq") : Tensor();
    Var key_acc = zeros({64, d}, f32), value_acc = zeros({64, e}, f32);
    Var adding = nothing_pending(), old_head = p.q.dim(1), old_tile = 0;
    const auto hand_over = [&](const Value& gradients) {
      const Stage slot = handed->produce();
      store(slot[0].tile({64, rows}, {me, 0}), gradients);
      slot.commit();
    };
    const auto start_query_acc = [&] {
      const Stage slot = handed->consume();
      const Value pending =
          rows == 128
              ? mma_async(slot[0].tile({128, 64}, {0, me}).transpose(), keys, 0)
              : mma_async(slot[0].transpose(), keys.tile({128, pass.dq_size / 2}, {0, me}), 0);
      slot.release_after(pending);
      return pending;
    };
    const auto add_query_acc = [&](const Value& pending) {
      const Value lines = Backward::as_lines(wait(pending));
      wait(adding);
      store(staged, lines);
      const Values place{own.at.batch, old_head, 2 * (own.first_tile + old_tile) + me, 0};
      adding = copy(staged, pass.dq_acc.tile(lines.shape(), place), {.add = true});
    };
    const auto store_gradient = [&](const Tensor& to, const Value& acc, const Tensor& staging) {
      store(staging, cast(acc, pass.type));
      copy(staging, own.result(to, acc.dim(1)).tile(acc.shape(), {me, 0}));
    };
    if (pass.adds) hand_over(zeros({64, rows}, pass.type));
    loaded[0].wait(0);
    own.for_each_tile([&](const KeyBlock::Step& step) {
      const Stage stage = qs.consume();
      const Tensor q = stage[0], grad = stage[1];
      const auto fetch = [&](int which) { return load(stage[2].tile({1, rows}, {which, 0})); };
      // Loads are slow beside the products, so they come before the waits if registers allow.
      const Value level = loads_early ? fetch(0) : Value();
      const auto statistic = [&](int which) {
        return which == 0 && loads_early ? level : fetch(which);
      };
      const Value pending_products = mma_async(k, q.transpose(), 0);
      const Value pending_slopes = mma_async(v, grad.transpose(), 0);
      const auto [exact, derivatives] = own.weigh(step, wait(pending_products), statistic, me * 64);
      const Value mean = loads_early ? fetch(1) : Value();
      const Value weight_grads = wait(pending_slopes);
      const Value gradients =
          cast(derivatives * (weight_grads - (loads_early ? mean : fetch(1))), pass.type);
      const Value weights = cast(exact, pass.type);
      // Handing over beside the products is faster, where there are registers for it.
      if (pass.adds && is_cramped) hand_over(gradients);
      const Value query_acc = pass.adds ? start_query_acc() : Value();
      value_acc = mma_async(weights, grad, value_acc);
      key_acc = mma_async(gradients, q, key_acc);
      if (pass.adds && !is_cramped) hand_over(gradients);
      if (pass.adds) add_query_acc(query_acc);
      old_head = step.scoring.head, old_tile = step.index;
      key_acc = wait(key_acc);
      value_acc = wait(value_acc);
      stage.release();
    });
    const Value last = pass.adds ? start_query_acc() : Value();
    store_gradient(dv, value_acc, v);
    if (pass.adds) add_query_acc(last);
    done[0].arrive();
    done[0].wait(0);
    store_gradient(dk, key_acc * *p.options.scale, k);
  });
}

}  // namespace kiln::kernels::detail
