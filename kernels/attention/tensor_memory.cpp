// Scores, weights and accumulators all live in tensor memory, and one thread starts every product.
// A block has two tiles of 128 queries if they fit, each with a warpgroup for its softmax. Another
// warpgroup corrects the accumulators when a row's level rises, and stores them, so that the
// softmax never touches them.

#include "dsl/tensor_memory.h"

#include "dsl/online_softmax.h"
#include "kernels/attention/problem.h"

namespace kiln::kernels::detail {

void attend_in_tensor_memory(const Problem& p, const Attended& result) {
  constexpr int64_t rows = 128, keys = 64, band = 32;
  const DType type = p.q.dtype();
  const int64_t d = p.key_size, e = p.value_size;
  const int tiles = std::max(d, e) <= 128 ? 2 : 1, stages = 2 * tiles;

  launch({.grid = {p.tile_count(p.q, tiles * rows), p.q.dim(1), p.q.dim(0)}}, [&] {
    const Tensor q = shared({tiles, rows, d}, type, "q");
    const Pipeline ks = pipeline(stages, {shared({keys, d}, type, "k")});
    const Pipeline vs = pipeline(stages, {shared({keys, e}, type, "v")});
    const TensorMemory scores = tensor_memory({rows, tiles * keys}, f32, {.name = "scores"});
    const TensorMemory weights = tensor_memory({rows, tiles * keys}, type, {.name = "weights"});
    const TensorMemory acc = tensor_memory({rows, tiles * e}, f32, {.name = "accumulator"});
    // A step's factors, in turn in two slots for each tile. Those after the last step normalise.
    const Tensor factors = shared({2 * tiles, rows, 1}, f32, "factors");
    const Barriers q_full(1, tiles, "q"), scored(tiles, 1, "scored"), read(tiles, 4, "read"),
        rose(2 * tiles, 4, "rose"), ready(tiles, 8, "ready"), summed(tiles, 1, "summed");

    const auto [index, query] =
        p.locate(p.options.query_starts, block(2), block_count() - 1 - block(), tiles * rows);
    const Scoring scoring{p.options, p.sequence(index), block(1)};
    const Sequence& at = scoring.sequence;
    const auto [first, end] = scoring.key_tiles(query, tiles * rows, keys);
    const Value steps = where(query < at.queries, maximum(end - first, 0), 0);
    const auto rows_of = [&](const Tensor& x, const Value& tile, int64_t width) {
      return p.queries_of(x, at, block(1), query + tile * rows, {rows, width});
    };

    role({.copies = tiles, .name = "softmax"}, [&] {
      const Value me = role_copy(), top = query + me * rows;
      OnlineSoftmax softmax(rows, {log2_scale(p.options), type, 4});
      softmax.restart(scoring.sink());
      const auto send = [&](const Value& step, const Value& factor) {
        store(factors[2 * me + (step & 1)], factor);
        rose[2 * me + (step & 1)].arrive();
      };
      for (Value step : range(steps)) {
        scored[me].wait(step & 1);
        const Value products = load(scores.columns(me * keys, keys));
        read[me].arrive();
        const Value left = (first + step) * keys;
        const Value row = top + iota({rows, keys}, 0), key = left + iota({rows, keys}, 1);
        const Value logits = scoring.masked(scoring.logits(products, row, key), row, key,
                                            scoring.misses_any(top, rows, left, keys));
        send(step, softmax.make_room_for(logits));
        const Value rounded = cast(softmax.weigh(logits), type);
        summed[me].wait(~step & 1);
        store(weights.columns(me * keys, keys), rounded);
        ready[me].arrive();
      }
      send(steps, softmax.normaliser());
      if (result.lse) store(rows_of(result.lse->expand_dims(-1), me, 1), softmax.log_sum_exp());
    });

    role({.name = "correction"}, [&] {
      const auto receive = [&](const Value& step, const Value& tile) {
        rose[2 * tile + (step & 1)].wait(step >> 1 & 1);
        summed[tile].wait(~step & 1);
        return load(factors[2 * tile + (step & 1)]);
      };
      for (int64_t column = 0; column < tiles * e; column += band)
        store(acc.columns(column, band), 0.0);
      for (Value step : range(steps)) {
        for (Value tile : range(tiles)) {
          const Value factor = receive(step, tile);
          for (auto _ : when(min(factor) != 1)) {
            for (Value column : range(tile * e, (tile + 1) * e, band))
              store(acc.columns(column, band), load(acc.columns(column, band)) * factor);
          }
          ready[tile].arrive();
        }
      }
      for (Value tile : range(tiles)) {
        const Value normaliser = receive(steps, tile);
        for (int64_t column = 0; column < e; column += band)
          store(rows_of(result.out, tile, e).window({rows, band}, {0, column}),
                cast(load(acc.columns(tile * e + column, band)) * normaliser, type));
      }
    });

    role({.warps = 1, .name = "products"}, [&] {
      q_full[0].wait(0);
      for (Value step : range(steps + 1)) {
        for (auto _ : when(step < steps)) {
          const Stage k = ks.consume();
          for (int tile = 0; tile < tiles; ++tile) {
            read[tile].wait(~step & 1);
            start_mma(q[tile], k[0].transpose(), scores.columns(tile * keys, keys),
                      {.keep = false});
            arrive_after_products(scored[tile]);
          }
          k.release_after_products();
        }
        for (auto _ : when(step > 0)) {
          const Stage v = vs.consume();
          for (int tile = 0; tile < tiles; ++tile) {
            ready[tile].wait(~step & 1);
            start_mma(weights.columns(tile * keys, keys), v[0], acc.columns(tile * e, e));
            arrive_after_products(summed[tile]);
          }
          v.release_after_products();
        }
      }
    });

    role({.warps = 1, .name = "producer"}, [&] {
      for (int tile = 0; tile < tiles; ++tile) copy(rows_of(p.q, tile, d), q[tile], q_full[0]);
      for (Value j : range(first, first + steps)) {
        const Value head = p.key_head(block(1));
        copy(p.keys_of(p.k, at, head, j * keys, {keys, d}), ks.produce()[0]);
        copy(p.keys_of(p.v, at, head, j * keys, {keys, e}), vs.produce()[0]);
      }
    });
  });
}

}  // namespace kiln::kernels::detail
