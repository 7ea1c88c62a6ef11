// Decoding with multi-head latent attention: all heads share keys of 576 columns, whose first 512
// are the values too. A 64x512 result is half of the register file, so two warpgroups each keep
// one half of its columns, and work as a seesaw. They own the tiles of keys in turn: the owner
// computes a tile's weights and hands them over, and both apply them to their half of the values.
// Only two tiles fit in shared memory, so each half of a tile is refilled as soon as it is free.

#include "kernels/attention/paged.h"
#include "kernels/families.h"

namespace kiln::kernels {

using namespace detail;

namespace {

constexpr int64_t rows = 64, keys = 64, half = 256, rotary = 64, key_size = 2 * half + rotary;

void seesaw(Paged& paged, const Tensor& cache) {
  const DType type = cache.dtype();
  paged.run({rows, keys, 1, 1}, [&](const Paged::Share& share) {
    // The near half of a tile is its owner's, who is done with it first.
    const Pipeline near = pipeline(2, {shared({keys, half}, type, "near")}, {.in_turn = true});
    const Pipeline far =
        pipeline(2, {shared({keys, half}, type, "far"), shared({keys, rotary}, type, "rotary")});
    const Tensor q = shared({rows, key_size}, type, "q");
    const Tensor handed = shared({rows, keys}, type, "weights");
    const Tensor levels = shared({rows, 1}, f32, "levels"),
                 totals = shared({2, rows, 1}, f32, "totals");
    const Barriers q_full(1, 1, "q"), summed(1, 8, "summed");
    Turns turns(2);
    const Value pairs = cdiv(share.end - share.first, 2);

    role({.registers = 40, .name = "producer"}, [&] {
      copy(paged.queries(key_size), q, q_full[0]);
      for (Value i : range(2 * pairs)) {
        const Value j = share.first + i, own = (i & 1) * half;
        paged.fetch(share, cache, j, own, near.produce()[0]);
        const Stage stage = far.produce();
        paged.fetch(share, cache, j, half - own, stage[0]);
        paged.fetch(share, cache, j, 2 * half, stage[1]);
      }
    });

    role({.registers = 232, .copies = 2, .name = "consumer"}, [&] {
      const Value me = role_copy(), own = me * half;
      const auto q_part = [&](const Value& column, int64_t width) {
        return q.window({rows, width}, {0, column});
      };
      OnlineSoftmax softmax = paged.start_softmax(share, 4);
      Var out = zeros({rows, half}, f32);
      const auto apply_handed = [&] {
        const Stage theirs = far.consume();
        out = mma(handed, theirs[0], rescaled(out, softmax.rise_to(load(levels))));
        theirs.release();
      };
      q_full[0].wait(0);
      near.skip(me);
      for (Value pair : range(pairs)) {
        const Value j = share.first + 2 * pair + me;
        const Stage mine = near.consume();
        near.skip(1);
        Value products = mma(q_part(own, half), mine[0].transpose());
        turns.take();
        for (auto _ : when(j > share.first)) apply_handed();
        const Stage rest = far.consume();
        products = mma_async(q_part(half - own, half), rest[0].transpose(), products);
        products = wait(mma_async(q_part(2 * half, rotary), rest[1].transpose(), products));
        paged.clear_unused(share, j, {mine[0], rest[0]});
        rest.release();
        const Value logits = paged.logits(share, products, j),
                    factor = softmax.make_room_quickly(logits);
        const Value weights = cast(softmax.weigh(logits), type);
        store(handed, weights);
        store(levels, softmax.level());
        turns.pass();
        out = mma(weights, mine[0], rescaled(out, factor));
        mine.release();
      }
      for (auto _ : when(me == 0 && pairs > 0)) {
        turns.take();
        apply_handed();
      }
      store(totals[me], softmax.total());
      summed[0].arrive();
      summed[0].wait(0);
      softmax.add_total(load(totals[1 - me]));
      paged.finish(out, softmax, own, q_part(own, half));
    });
  });
}

void mla_decode(Tensor q, Tensor cache, Tensor page_table, Tensor lengths,
                std::optional<double> scale) {
  require(cache.rank() == 3, "the cache must be [pages, page size, 576]");
  require(cache.dim(2) == key_size, "the cache must be [pages, page size, 576]");
  const Tensor keys = cache.expand_dims(1);
  Paged paged(q, keys, 2 * half, page_table, lengths, {.scale = scale});
  if (target().wgmma && q.dtype() != f32 && has_aligned_rows({cache}) &&
      paged.has_aligned_queries()) {
    seesaw(paged, keys);
  } else {
    decode_by_tiles(paged, keys, {}, 2 * half);
  }
}

}  // namespace

void add_mla_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("mla_decode", mla_decode, {"q", "cache", "page_table", "lengths", "scale"}));
}

}  // namespace kiln::kernels
