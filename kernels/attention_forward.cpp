// A producer feeds warpgroups that take turns on the tensor cores. In a turn, one multiplies its
// queries by the next keys, and the last weights by their values; its softmax runs meanwhile. The
// stream of turns runs on from one tile of queries into the next, so an output is stored one step
// late. An empty tile before the first and one after the last make the ends regular.

#include "kiln/dsl/channel.h"
#include "kiln/kernels/attention_problem.h"
#include "kiln/kernels/online_softmax.h"

namespace kiln::kernels::detail {
namespace {

constexpr int64_t rows = 64;  // Of one warpgroup.

struct Schedule {
  int groups, stages, query_stages;
  int64_t keys;  ///< In one step.
  bool holds_q;  ///< In registers.
  bool even;     ///< All tiles take equally long.
};

Schedule choose_schedule(const Problem& p) {
  const AttentionOptions& o = p.options;
  const bool even = !o.causal && o.window == 0 && !o.keys && !p.is_packed();
  const int64_t size = std::max(p.key_size, p.value_size), bytes = size_of(p.q.dtype());
  const auto groups = static_cast<int>(tunable("groups", {2, 3, 4}));
  const int64_t keys =
      tunable("keys", {64, 80, 96, 128, 160, 192, 256}, size <= 128 || bytes == 1 ? 128 : 64);
  const bool held = tunable("held", {0, 1}, size <= 128 && groups == 2) != 0;
  const auto stages = static_cast<int>(tunable("stages", {2, 3, 4}, size * bytes <= 128 ? 3 : 2));
  return {groups,
          stages,
          static_cast<int>(tunable("query_stages", {1, 2}, size * bytes <= 128 ? 2 : 1)),
          keys,
          held,
          even};
}

/// Reorders each 16 columns so that an fp8 result of wgmma is already held as a factor must be.
Value in_factor_order(const Value& x) {
  return reshape(permute(reshape(x, {x.dim(0), -1, 2, 4, 2}), {0, 1, 3, 2, 4}), x.shape());
}

/// v as wgmma needs it in fp8: with the keys innermost, in the order of the weights.
Tensor reordered(const Tensor& v, int64_t size) {
  const Tensor result = workspace({v.dim(0), v.dim(1), size, cdiv(v.dim(2), 16) * 16}, v.dtype());
  launch({.grid = {cdiv(v.dim(2), 128), v.dim(1), v.dim(0)}}, [&] {
    const Value tile = load(v.tile({128, size}, {block(2), block(1), block(0), 0}));
    store(result.tile({size, 128}, {block(2), block(1), 0, block(0)}),
          in_factor_order(transpose(tile)));
  });
  return result.transpose();
}

}  // namespace

void attend_in_turns(const Problem& p, const Attended& result) {
  const Schedule s = choose_schedule(p);
  const DType type = p.q.dtype();
  const Tensor v = type == e4m3 ? reordered(p.v, p.value_size) : p.v;
  const int64_t height = rows * s.groups;
  const Value heads = p.q.dim(1), none = p.sequence_count(), tiles = p.tile_count(p.q, height);
  const Value all_heads = p.q.dim(0) * heads, tickets = all_heads * tiles;
  const Tensor drawn = s.even ? Tensor() : workspace({}, index_type(), {.zeroed = true});
  const int64_t piece = tunable("piece", {0, 16, 32, 64, 96, 128, 192, 256});
  const int64_t take_turns = tunable("turns", {1, 0, 2});

  launch({.grid = minimum(resident_blocks(), tickets)}, [&] {
    const Pipeline qs = pipeline(s.groups * s.query_stages, {shared({rows, p.key_size}, type, "q")},
                                 {.in_turn = true});
    const Pipeline ks = pipeline(s.stages, {shared({s.keys, p.key_size}, type, "k")});
    const Pipeline vs = pipeline(s.stages, {shared({s.keys, p.value_size}, type, "v")});
    const Channel jobs(5);
    Turns turns(s.groups);

    role({.registers = s.groups == 2 ? 24 : 32, .name = "producer"}, [&] {
      Var ticket = block(), old_batch = p.q.dim(0), old_head = 0, old_key = 0;
      for (auto _ : loop()) {
        // Heads go in bands that fill the device twice, and a band's longest tiles go first.
        const Value band = s.even ? 1 : maximum(2 * block_count() / tiles, 1);
        const Value left = maximum(tickets - 1 - ticket, 0), done = ticket >= tickets;
        const Value next = s.even ? Value(ticket) : atomic_add(drawn, 1, {.order = Order::relaxed});
        const Value first_head = left / (band * tiles) * band, within = left % (band * tiles);
        const Value count = minimum(all_heads - first_head, band),
                    number = first_head + within % count;
        const auto [index, query] =
            p.locate(p.options.query_starts, number / heads, within / count, height);
        const Scoring scoring{p.options, p.sequence(where(done, none, index)), number % heads};
        const Sequence& at = scoring.sequence;
        const auto [first, end] = scoring.key_tiles(query, height, s.keys);
        const Value last = where(done, first, maximum(end - 1, first)),
                    head = p.key_head(scoring.head);
        const auto feed = [&](const Value& j) {
          const Value key = at.first_key + j * s.keys;
          if (piece)
            copy(v.window(
                     {s.keys, p.value_size},
                     {old_batch, old_head, assume_multiple(old_key, p.is_packed() ? 1 : 16), 0}),
                 vs.produce()[0]);
          copy(p.k.window({s.keys, p.key_size}, {at.batch, head, key, 0}), ks.produce()[0]);
          if (!piece)
            copy(v.window(
                     {s.keys, p.value_size},
                     {old_batch, old_head, assume_multiple(old_key, p.is_packed() ? 1 : 16), 0}),
                 vs.produce()[0]);
          old_batch = at.batch, old_head = head, old_key = key;
        };
        for (auto _ : when(p.is_packed() ? done || query < at.queries : true)) {
          jobs.send({at.index, scoring.head, query, first, last});
          // A slot for q that is still in use must not hold up the keys.
          const bool is_free = s.holds_q || s.query_stages > 1;
          if (!is_free) feed(last);
          for (int64_t row = 0; row < height; row += rows)
            copy(p.q.window({rows, p.key_size},
                            {at.batch, scoring.head, at.first_query + query + row, 0}),
                 qs.produce()[0]);
          for (Value j : range(is_free ? last : last - 1, first - 1, -1)) feed(j);
        }
        ticket = block_count() + next;
        leave_if(done);
      }
    });

    role(
        {.registers = s.groups == 2   ? 240
                      : s.groups == 3 ? 160
                                      : 112,
         .copies = s.groups,
         .name = "consumer"},
        [&] {
          OnlineSoftmax softmax(rows, 4, type, log2_scale(p.options));
          Var out = zeros({rows, p.value_size}, f32);
          Var carried = piece ? full({rows, s.keys}, -infinity, f32) : zeros({rows, s.keys}, type);
          Var old_index = none, old_head = 0, old_query = 0;
          const bool ss = tunable("ss", {0, 1}) != 0;
          const Tensor ps = ss ? shared({rows, s.keys}, type, "weights") : Tensor();
          if (ss) store(ps, carried);
          qs.skip(role_copy());
          for (auto _ : loop()) {
            const Values job = jobs.receive();
            const Scoring scoring{p.options, p.sequence(job[0]), job[1]};
            const Value query = job[2] + role_copy() * rows, first = job[3], last = job[4];
            const Stage q = qs.consume();
            qs.skip(s.groups - 1);
            const TiledMma left{type == e4m3 ? "wgmma.m64n8k32.e4m3" : "wgmma.m64n8k16.bf16"};
            const Factor queries =
                s.holds_q ? Factor(arrange(load(q[0]), left.a({rows, p.key_size}))) : Factor(q[0]);
            if (s.holds_q) q.release();
            const auto as_factor = [&](const Value& x) {
              return cast(type == e4m3 ? in_factor_order(x) : x, type);
            };
            const Sequence old = p.sequence(old_index);
            Value normaliser;
            const auto close = [&] {
              normaliser = softmax.normaliser();
              if (result.lse)
                store(p.queries_of(*result.lse, old, old_head)
                          .expand_dims(1)
                          .window({rows, 1}, {old_query, 0}),
                      softmax.log_sum_exp());
              softmax.restart(scoring.sink());
            };
            const auto finish = [&](const Value& sums) {
              const Value done = cast(sums * normaliser, result.out.dtype());
              store(p.queries_of(result.out, old, old_head).window(done.shape(), {old_query, 0}),
                    done);
            };
            const auto logits_of = [&](const Value& products, const Value& j, bool is_first) {
              if (!s.holds_q)
                for (auto _ : when(j == first)) q.release();
              const Value row = query + iota(products.shape(), 0),
                          key = j * s.keys + iota(products.shape(), 1);
              const Value at_edge =
                  s.even && !is_first ? false : scoring.misses_any(query, rows, j * s.keys, s.keys);
              return scoring.masked(scoring.logits(products, row, key), row, key, at_edge);
            };
            const auto step = [&](const Value& j, bool is_first) {
              if (piece) {
                const Stage values = vs.consume();
                if (take_turns) turns.take();
                Value sums = out;
                for (int64_t at = 0; at < s.keys; at += piece) {
                  const Value weights = as_factor(softmax.weigh(slice(carried, 1, at, piece)));
                  if (take_turns == 1 && at + piece == s.keys) turns.pass();
                  sums = mma_async(weights, values[0].window({piece, p.value_size}, {at, 0}), sums);
                }
                const Stage k = ks.consume();
                const Value pending = mma_async(queries, k[0].transpose(), 0);
                if (take_turns == 2) turns.pass();
                if (is_first) close();
                sums = wait(sums);
                values.release();
                if (is_first) finish(sums);
                const Value products = wait(pending);
                k.release();
                carried = logits_of(products, j, is_first);
                const Value factor = softmax.make_room_for(carried);
                out = is_first ? zeros_like(out) : rescaled(sums, factor);
                return;
              }
              const Stage k = ks.consume();
              if (take_turns) turns.take();
              const Value pending_products = mma_async(queries, k[0].transpose(), 0);
              const Stage values = vs.consume();
              const Value pending_sums =
                  mma_async(ss ? Factor(ps) : Factor(carried), values[0], out);
              if (take_turns) turns.pass();
              if (is_first) close();
              const Value products = wait(pending_products);
              k.release();
              const Value logits = logits_of(products, j, is_first),
                          factor = softmax.make_room_for(logits);
              const Value weights = softmax.weigh(logits), sums = wait(pending_sums);
              values.release();
              if (is_first) finish(sums);
              out = is_first ? zeros_like(out) : rescaled(sums, factor);
              if (ss)
                store(ps, as_factor(weights));
              else
                carried = as_factor(weights);
            };
            step(last, true);
            old_index = job[0], old_head = job[1], old_query = query;
            leave_if(job[0] == none);
            for (Value i : range(last - first)) step(last - 1 - i, false);
          }
        });
  });
}

}  // namespace kiln::kernels::detail
