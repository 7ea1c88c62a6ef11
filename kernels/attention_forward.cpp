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
  int groups, stages, query_stages, cluster;
  int64_t keys;  ///< In one step.
  int64_t held;  ///< Columns of q that stay in registers.
  bool even;     ///< All tiles take equally long.
};

Schedule choose_schedule(const Problem& p) {
  const AttentionOptions& o = p.options;
  const bool even = !o.causal && o.window == 0 && !o.keys && !p.is_packed();
  const int64_t size = std::max(p.key_size, p.value_size), bytes = size_of(p.q.dtype());
  const auto groups = static_cast<int>(tunable("groups", {2, 3}));
  const int64_t keys =
      tunable("keys", {64, 80, 96, 128, 144, 160, 176, 192}, size <= 128 || bytes == 1 ? 128 : 64);
  const int64_t held = std::min(p.key_size, tunable("held", {0, 64, 128}, size <= 128 ? 128 : 0));
  const auto stages = static_cast<int>(tunable("stages", {2, 3}));
  const auto cluster = static_cast<int>(even ? tunable("cluster", {1, 2}) : 1);
  return {groups, stages, static_cast<int>(tunable("query_stages", {1, 2})), cluster, keys,
          held,   even};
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
  const Value heads = p.q.dim(1), none = p.sequence_count();
  const Value tiles = cdiv(p.tile_count(p.q, height), s.cluster) * s.cluster;
  const Value all_heads = p.q.dim(0) * heads, tickets = all_heads * tiles;
  const Tensor drawn = s.even ? Tensor() : workspace({}, index_type(), {.zeroed = true});

  launch({.grid = minimum(resident_blocks(), tickets), .cluster = s.cluster}, [&] {
    const Pipeline qs = pipeline(s.groups * s.query_stages, {shared({rows, p.key_size}, type, "q")},
                                 {.in_turn = true});
    const Pipeline ks = pipeline(s.stages, {shared({s.keys, p.key_size}, type, "k")});
    const Pipeline vs = pipeline(s.stages, {shared({s.keys, p.value_size}, type, "v")});
    const Channel jobs(5);
    Turns turns(s.groups);
    const bool take_turns = tunable("turns", {1, 0}) != 0;

    role({.registers = s.groups == 2 ? 24 : 32, .name = "producer"}, [&] {
      copy(v.window({s.keys, p.value_size}, {0, 0, v.dim(2), 0}), vs.produce()[0],
           {.multicast = true});
      Var ticket = block();
      for (auto _ : loop()) {
        // Heads go in bands that fill the device twice, and a band's longest tiles go first.
        const Value band = s.even ? 1 : maximum(2 * block_count() / tiles, 1);
        const Value left = maximum(tickets - 1 - ticket, 0), done = ticket >= tickets;
        const Value first_head = left / (band * tiles) * band, within = left % (band * tiles);
        const Value count = minimum(all_heads - first_head, band),
                    number = first_head + within % count;
        const auto [index, query] =
            p.locate(p.options.query_starts, number / heads, within / count, height);
        const Scoring scoring{p.options, p.sequence(where(done, none, index)), number % heads};
        const Sequence& at = scoring.sequence;
        const auto [first, end] = scoring.key_tiles(query, height, s.keys);
        const Value last = where(done, first, maximum(end - 1, first)),
                    key_head = p.key_head(scoring.head);
        const auto fetch = [&](const Tensor& x, int64_t size, const Pipeline& to, const Value& j) {
          copy(x.window({s.keys, size}, {at.batch, key_head, at.first_key + j * s.keys, 0}),
               to.produce()[0], {.multicast = true});
        };
        for (auto _ : when(p.is_packed() ? done || query < at.queries : true)) {
          jobs.send({at.index, scoring.head, query, first, last});
          fetch(p.k, p.key_size, ks, last);
          for (int group = 0; group < s.groups; ++group)
            copy(p.q.window({rows, p.key_size},
                            {at.batch, scoring.head, at.first_query + query + group * rows, 0}),
                 qs.produce()[0]);
          for (Value j : range(last, first, -1)) {
            fetch(v, p.value_size, vs, j);
            fetch(p.k, p.key_size, ks, j - 1);
          }
          for (auto _ : when(!done)) fetch(v, p.value_size, vs, first);
        }
        leave_if(done);
        ticket = block_count() +
                 (s.even ? Value(ticket) : atomic_add(drawn, 1, {.order = Order::relaxed}));
      }
    });

    role({.registers = s.groups == 2 ? 240 : 160, .copies = s.groups, .name = "consumer"}, [&] {
      OnlineSoftmax softmax(rows, 4, type);
      Var out = zeros({rows, p.value_size}, f32), weights = zeros({rows, s.keys}, type);
      Var old_index = none, old_head = 0, old_query = 0;
      qs.skip(role_copy());
      for (auto _ : loop()) {
        const Values job = jobs.receive();
        const Scoring scoring{p.options, p.sequence(job[0]), job[1]};
        const Value query = job[2] + role_copy() * rows, first = job[3], last = job[4];
        const Stage q = qs.consume();
        qs.skip(s.groups - 1);
        const TiledMma factor{type == e4m3 ? "wgmma.m64n8k32.e4m3" : "wgmma.m64n8k16.bf16"};
        const Value held = s.held == 0 ? Value()
                                       : arrange(load(q[0].tile({rows, s.held}, {0, 0})),
                                                 factor.a({rows, s.held}));
        const int64_t rest = p.key_size - s.held;
        if (rest == 0) q.release();
        const auto release_q = [&](const Value& j) {
          if (rest > 0)
            for (auto _ : when(j == first)) q.release();
        };

        // Gives the finished sum, and the factor that brings it to the new weights' level.
        const auto step = [&](const Value& j, bool is_first) {
          const Value needs_mask = s.even && !is_first ? false : scoring.misses_any(query, rows, j * s.keys, s.keys);
          const Stage k = ks.consume();
          if (take_turns) turns.take();
          Value products = 0;
          if (s.held > 0)
            products = mma_async(held, k[0].window({s.keys, s.held}, {0, 0}).transpose(), products);
          if (rest > 0)
            products = mma_async(q[0].window({rows, rest}, {0, s.held}),
                                 k[0].window({s.keys, rest}, {0, s.held}).transpose(), products);
          const Stage values = vs.consume();
          const Value pending = mma_async(weights, values[0], out);
          if (take_turns) turns.pass();
          products = wait(products);
          k.release();
          release_q(j);
          const Value row = query + iota(products.shape(), 0),
                      key = j * s.keys + iota(products.shape(), 1);
          const auto [next, factor] =
              softmax.add(scoring.masked(scoring.logits(products, row, key), row, key, needs_mask),
                          scoring.log2_scale());
          const Value finished = wait(pending);
          values.release();
          const Value sum = is_first ? finished : rescaled(finished, factor);
          weights = cast(type == e4m3 ? in_factor_order(next) : next, type);
          return sum;
        };
        
        const Sequence old = p.sequence(old_index);
        const Value normaliser = softmax.normaliser();
        if (result.lse)
          store(p.queries_of(*result.lse, old, old_head)
                    .expand_dims(1)
                    .window({rows, 1}, {old_query, 0}),
                softmax.log_sum_exp());
        softmax.restart(scoring.sink());
        const Value done = cast(step(last, true) * normaliser, result.out.dtype());
        const int64_t buffers = (height * s.query_stages * p.key_size +
                                 s.stages * s.keys * (p.key_size + p.value_size)) *
                                size_of(type);
        const bool no_room = buffers + height * 128 + 4096 > target().shared_bytes;
        store(p.queries_of(result.out, old, old_head).window(done.shape(), {old_query, 0}),
              no_room ? arrange(done, warpgroup_layout(done.shape())) : done);
        old_index = job[0], old_head = job[1], old_query = query;
        out = zeros_like(out);
        leave_if(job[0] == none);
        for (Value i : range(last - first)) out = step(last - 1 - i, false);
      }
    });
  });
}

}  // namespace kiln::kernels::detail
