// A producer feeds warpgroups of 64 queries each. In a step, a warpgroup multiplies its queries by
// the next keys, and the last step's weights by their values. Warpgroups take turns, so that one's
// softmax runs beside another's products. Steps run on from one tile of queries into the next, so
// an output is stored one step late. An empty tile before the first and one after the last make the
// ends regular.

#include "dsl/batch_invariance.h"
#include "dsl/channel.h"
#include "dsl/online_softmax.h"
#include "dsl/tile_queue.h"
#include "kernels/attention/fp8.h"
#include "kernels/attention/problem.h"

namespace kiln::kernels::detail {
namespace {

constexpr int64_t rows = 64;

struct Schedule {
  int groups;
  int64_t keys;   ///< In one step.
  bool overlaps;  ///< Both products are in flight at once, which takes more registers.
  bool holds_q;   ///< In registers.
  bool staggers;  ///< Turns are for starting the softmax, not the products.
};

/// The less the tensor cores have to do for each score, the more warpgroups it takes to feed them.
Schedule choose_schedule(const Problem& p, bool even, bool lse) {
  const int64_t size = std::max(p.key_size, p.value_size), bytes = size * size_of(p.q.dtype());
  const Value length = !p.is_packed()      ? p.q.dim(2)
                       : batch_invariant() ? 2048
                                           : p.q.dim(2) / maximum(p.sequence_count(), 1);
  const bool is_simple = !p.options.score && !p.options.keys && !p.options.reach_left &&
                         p.options.reach_right.value_or(0) == 0;
  const auto is_long = [&] { return choose(length > (even ? 2048 : 4096)); };
  // Taller tiles are a quarter faster, unless they leave more of the device or their own rows idle.
  const auto two_are_faster = [&](int more) {
    const auto time = [&](int groups) {
      const Value tiles = cast(p.planned_batch() * p.q.dim(1), i64) * cdiv(length, rows * groups);
      return (even ? cdiv(tiles, target().sms) * target().sms : maximum(tiles, 2 * target().sms)) *
             groups;
    };
    return choose(length <= 128 || (!p.is_packed() && 5 * time(2) < 4 * time(more)));
  };
  const int most = bytes > 128 ? 2
                   : size > 64 || !is_simple || !p.masks_last_tile_only(rows, rows) || is_long()
                       ? 3
                       : 4;
  const int fitting = most > 2 && two_are_faster(most) ? 2 : most;
  const auto groups = static_cast<int>(tuned_groups() > 0 ? tuned_groups() : fitting);
  const bool is_cramped = bytes > 256 || groups == 4 || (p.options.score && p.options.keys);
  const int64_t keys = tunable("keys", {64, 96, 128}, is_cramped ? 64 : 128);
  // Masks, packing and statistics all take registers.
  const bool is_light = is_simple && !lse && even;
  const bool overlaps = tunable("overlap", {0, 1}, groups == 2 || (size <= 64 && is_light));
  const bool has_room =
      size <= 64 ? groups == 2 || (is_simple && !overlaps) : size <= 128 && groups == 2 && is_light;
  const bool staggers = tunable("stagger", {0, 1}, !overlaps && is_simple && size > 64);
  return {groups, keys, overlaps, tunable("hold_q", {0, 1}, has_room) != 0, staggers};
}

/// Heads are padded to a multiple of 32, which TMA copies in fewer boxes. Where products take most
/// of the time and the last 32 would be nearly all padding, 16 are faster.
int64_t tile_width(const Tensor& x, int64_t padded) {
  const bool is_wasted = padded > 64 && padded <= 128 && padded - specialize(x.dim(3)) >= 24;
  return is_wasted && size_of(x.dtype()) == 2 ? padded - 16 : padded;
}

}  // namespace

void attend_by_warpgroups(const Problem& p, const Attended& result) {
  const bool even = !p.hides_keys() && !p.is_packed();
  const Schedule s = choose_schedule(p, even, result.lse.has_value());
  const DType type = p.q.dtype();
  const int64_t d = tile_width(p.q, p.key_size), e = tile_width(p.v, p.value_size);
  const int64_t height = rows * s.groups;
  const int64_t row_bytes = std::max(d, e) * size_of(type);
  const int stages = row_bytes <= 128 ? 3 : 2;
  const int q_stages = !s.holds_q && height * row_bytes <= 32 * 1024 && e <= 128 ? 2 : 1;
  const bool waits_ahead = stages > 2 && s.groups < 4;
  const bool masks_once = p.masks_last_tile_only(s.overlaps ? height : rows, s.keys);
  const Tensor v = type == e4m3 ? reordered(p.v, e) : p.v;
  const TileQueue queue(p.q.dim(0) * p.q.dim(1), p.tile_count(p.q, height), !even, /*band=*/1);
  const Value none = p.sequence_count();

  launch({.grid = queue.grid(), .dependent = true}, [&] {
    const Pipeline qs =
        pipeline(s.groups * q_stages, {shared({rows, d}, type, "q")}, {.in_turn = true});
    const Pipeline ks =
        pipeline(stages, {shared({s.keys, d}, type, "k")}, {.waits_ahead = waits_ahead});
    const Pipeline vs =
        pipeline(stages, {shared({s.keys, e}, type, "v")}, {.waits_ahead = waits_ahead});
    const Pipeline& leading = s.overlaps ? ks : vs;
    const Channel jobs(5);
    Turns turns(s.staggers || (s.overlaps && s.groups < 4) ? s.groups : 1);
    start_next_launch();
    wait_for_previous_launch();

    role({.registers = s.groups == 2 ? 24 : 32, .name = "producer"}, [&] {
      Var old_batch = p.q.dim(0), old_head = 0, old_key = 0, old_end = 0;
      queue.for_each([&](const TileIndex& tile, const Value& done) {
        const Value batch = tile.row / p.q.dim(1), head = tile.row % p.q.dim(1);
        const auto [index, query] = p.locate(p.options.query_starts, batch, tile.column, height);
        const Scoring scoring{p.options, p.sequence(where(done, none, index)), head};
        const Sequence& at = scoring.sequence;
        const auto [first, end] = scoring.key_tiles(query, height, s.keys);
        const Value last = where(done, first, maximum(end - 1, first));
        const Value key_head = p.key_head(head);
        const auto feed = [&](const Value& j) {
          const Sequence old{.batch = old_batch, .first_key = 0, .keys = old_end};
          copy(p.keys_of(p.k, at, key_head, j * s.keys, {s.keys, d}), ks.produce()[0]);
          const Value old_row = assume_multiple(old_key, p.is_packed() ? 1 : 16);
          copy(p.keys_of(v, old, old_head, old_row, {s.keys, e}), vs.produce()[0]);
          old_batch = at.batch, old_head = key_head;
          old_key = at.first_key + j * s.keys, old_end = at.first_key + at.keys;
        };
        for (auto _ : when(p.is_packed() ? done || query < at.queries : true)) {
          jobs.send({at.index, head, query, first, last});
          // A slot for q that is still in use must not hold up the keys.
          const bool is_free = s.holds_q || q_stages > 1;
          if (!is_free) feed(last);
          for (int64_t row = 0; row < height; row += rows)
            copy(p.queries_of(p.q, at, head, query + row, {rows, d}), qs.produce()[0]);
          for (Value j : range(is_free ? last : last - 1, first - 1, -1)) feed(j);
        }
      });
    });

    role({.registers = 480 / s.groups / 16 * 16, .copies = s.groups, .name = "consumer"}, [&] {
      OnlineSoftmax softmax(rows, {log2_scale(p.options), type, 4});
      Var out = zeros({rows, e}, f32), weights = zeros({rows, s.keys}, type);
      Var old_index = none, old_head = 0, old_query = 0;
      std::optional<ChunkedAccumulator> chunked;
      if (type == e4m3) chunked.emplace(rows, e);
      const auto old_rows = [&](const Tensor& x, int64_t width) {
        // A wide fp8 result would spill with the code for a store that starts before its tensor.
        const Value top = assume_multiple(old_query, type == e4m3 && e > 64 ? rows : 1);
        return p.queries_of(x, p.sequence(old_index), old_head, top, {rows, width});
      };
      const auto add_values = [&] {
        const Stage values = vs.consume();
        const Value pending = mma_async(weights, values[0], out);
        values.release_after(pending);
        return pending;
      };
      // These two end the old tile, before and after its last product is done.
      const auto turn_over = [&](const Scoring& scoring) {
        const Value normaliser = softmax.normaliser();
        if (result.lse) store(old_rows(result.lse->expand_dims(-1), 1), softmax.log_sum_exp());
        softmax.restart(scoring.sink());
        return normaliser;
      };
      const auto finish = [&](const Value& pending, const Value& normaliser) {
        if (!normaliser.defined()) return wait(pending);
        const Value done = cast(wait(pending) * normaliser, result.out.dtype());
        const Tensor to = old_rows(result.out, e);
        chunked ? chunked->store_result(to, done) : store(to, done);
        return zeros({rows, e}, f32);
      };
      qs.skip(role_copy());
      for (auto _ : loop()) {
        const Values job = jobs.receive();
        const Scoring scoring{p.options, p.sequence(job[0]), job[1]};
        const Value query = job[2] + role_copy() * rows;
        // A constant saves a register.
        const Value first = p.options.reach_left || p.options.keys ? job[3] : 0;
        // Where the products are apart, a warpgroup can pass over keys that only later rows see.
        const Value own_end = scoring.key_tiles(query, rows, s.keys).end;
        const Value own_last = where(query < scoring.sequence.queries, own_end - 1, 0);
        const Value last = s.overlaps ? job[4] : clamp(own_last, first, job[4]);
        const Stage q = qs.consume();
        qs.skip(s.groups - 1);
        const TiledMma atom{type == e4m3 ? "wgmma.m64n8k32.e4m3" : "wgmma.m64n8k16.bf16"};
        const MmaOperand queries =
            s.holds_q ? MmaOperand(arrange(load(q[0]), atom.a({rows, d}))) : q[0];
        if (s.holds_q) q.release();

        const auto step = [&](const Value& j, bool is_first) {
          const Value earlier = s.overlaps ? Value() : add_values();
          if (!s.overlaps && is_first) {
            out = finish(earlier, turn_over(scoring));
            for (Value _ : range(job[4] - last))
              ks.consume().release(), vs.consume().release(), turns.take(), turns.pass();
          }
          const Stage k = ks.consume();
          if (!s.overlaps && !is_first) out = wait(earlier);
          if (!s.staggers) turns.take();
          const Value pending_products = mma_async(queries, k[0].transpose(), 0);
          const Value pending_acc = s.overlaps ? add_values() : Value();
          if (!s.staggers) turns.pass();
          if (waits_ahead && !is_first) leading.wait_ahead();
          if (s.staggers) turns.take();
          const Value normaliser = s.overlaps && is_first ? turn_over(scoring) : Value();
          const Value products = wait(pending_products);
          k.release();
          if (!s.holds_q && q_stages == 1)
            for (auto _ : when(j == first)) q.release();
          // A mask and a tile's end together need more registers than some schedules have.
          const bool ends_early =
              s.overlaps && is_first && (s.groups >= 3 || (s.holds_q && d > 64));
          if (ends_early) out = finish(pending_acc, normaliser);
          const Value misses = scoring.misses_any(query, rows, j * s.keys, s.keys);
          const Value row = query + iota({rows, 1}, 0), key = j * s.keys + iota({1, s.keys}, 1);
          const Value logits = scoring.masked(scoring.logits(products, row, key), row, key,
                                              masks_once && !is_first ? false : misses);
          const bool in_flight = s.overlaps && !ends_early;
          if (is_first) softmax.make_room_for(logits);
          if (!is_first && !in_flight) out = softmax.make_room_quickly(logits, out);
          const Value factor = !is_first && in_flight ? softmax.make_room_quickly(logits) : Value();
          if (s.staggers) turns.pass();
          const Value exact = softmax.weigh(logits);
          if (in_flight) out = finish(pending_acc, normaliser);
          if (factor.defined()) out = rescaled(out, factor);
          weights =
              type == e4m3 ? cast(in_operand_order(exact), type, saturate) : cast(exact, type);
        };
        step(last, true);
        old_index = job[0], old_head = job[1], old_query = query;
        leave_if(job[0] == none);
        if (waits_ahead) leading.wait_ahead();
        const auto later_step = [&](const Value& i) { step(last - 1 - i, false); };
        if (chunked) chunked->run(last - first, s.keys, out, softmax, later_step);
        if (!chunked)
          for (Value i : range(last - first)) later_step(i);
        if (q_stages == 2) q.release();
      }
    });
  });
}

}  // namespace kiln::kernels::detail
