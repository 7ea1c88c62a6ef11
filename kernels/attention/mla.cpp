// Decoding with multi-head latent attention: all heads share keys of 576 columns, whose first 512
// are the values too. A 64x512 result is half of the register file, so two warpgroups each keep
// one half of its columns, and work as a seesaw. They own the tiles of keys in turn: the owner
// computes a tile's weights and hands them over, and both apply them to their half of the values.
// Only two tiles fit in shared memory, so each half of a tile is refilled as soon as it is free.

#include "kernels/attention/paged.h"
#include "kernels/common.h"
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

    role({.registers = paged.gathers() ? 56 : 40, .name = "producer"}, [&] {
      copy(paged.queries(key_size), q, q_full[0]);
      for (Value i : range(2 * pairs)) {
        const Value own = (i & 1) * half;
        const Paged::Fetch fetch = paged.look_up(share, share.first + i);
        fetch(cache, own, near.produce()[0]);
        const Stage stage = far.produce();
        fetch(cache, half - own, stage[0]);
        fetch(cache, 2 * half, stage[1]);
      }
    });

    role({.registers = paged.gathers() ? 224 : 232, .copies = 2, .name = "consumer"}, [&] {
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
        const auto logits_of = paged.masking(share, j);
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
        const Value logits = logits_of(products), factor = softmax.make_room_quickly(logits);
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

void attend(const Tensor& q, const Tensor& keys, const PageTable& table,
            std::optional<double> scale, const Attended& result) {
  Paged paged(q, keys, table, {.scale = scale}, result);
  if (target().wgmma && q.dtype() != f32 && has_aligned_rows({keys}) &&
      paged.has_aligned_queries()) {
    seesaw(paged, keys);
  } else {
    decode_by_tiles(paged, keys, {}, 2 * half);
  }
}

void mla_decode(Tensor q, Tensor cache, Tensor page_table, Tensor lengths,
                std::optional<double> scale) {
  require(cache.rank() == 3, "the cache must be [pages, page size, 576]");
  require(cache.dim(2) == key_size, "the cache must be [pages, page size, 576]");
  const Tensor keys = cache.expand_dims(1);
  attend(q, keys, {page_table, lengths, keys}, scale, decoded(q, 2 * half));
}

/// FlashMLA's packed key has its value in e4m3, an f32 scale for each 128 of those, and then its
/// rotary part in bf16. This widens all keys, or if that is less, only the chosen ones.
void unpack(Tensor& cache, Tensor& indices, DType type) {
  constexpr int64_t count = 16, group = 128, value = 2 * half;
  require(cache.dtype() == u8 && cache.dim(1) == value + 16 + 2 * rotary && cache.is_contiguous(1),
          "a packed cache must have 656 neighbouring bytes for each key");
  const bool all = choose(cache.dim(0) <= indices.numel());
  const Tensor wide = workspace({all ? cache.dim(0) : indices.numel(), key_size}, type);
  const Tensor places = all ? indices : workspace(indices.shape(), index_type());
  launch({.grid = cdiv(wide.dim(0), count), .warps = 4}, [&] {
    const auto own = [](const Tensor& x) { return x.flatten().tile({count}, {block()}); };
    const Value row = block() * count + arange(count);
    const Value key = all ? row : load(own(indices), {.padding = -1});
    if (!all) {
      check(key >= -1 && key < cache.dim(0), "indices[{}][{}] is {}, but the cache has {} keys",
            {row / indices.dim(1), row % indices.dim(1), key, cache.dim(0)});
      store(own(places), where(key < 0, -1, row));
    }
    const auto read = [&](int64_t first, int64_t bytes, DType as) {
      return bitcast(load(cache.window({1, bytes}, {0, first}).take(0, key)), as);
    };
    for (int64_t i = 0; i < value / group; ++i)
      store(wide.tile({count, group}, {block(), i}),
            cast(widen(read(i * group, group, e4m3)) * read(value + 4 * i, 4, f32), type));
    store(wide.tile({count, rotary}, {block(), value / rotary}),
          cast(read(value + 16, 2 * rotary, bf16), type));
  });
  cache = wide, indices = places;
}

/// Each token is a sequence of its own, whose pages are its chosen keys.
void sparse_mla(Tensor q, Tensor cache, Tensor indices, std::optional<double> scale, bool lse) {
  require(q.rank() == 3, "q must be [tokens, heads, 576]");
  require(cache.rank() == 2 || cache.rank() == 3,
          "the cache must be [keys, 576], or pages of them");
  require(indices.rank() == 2 && is_integer(indices.dtype()) && is_signed(indices.dtype()),
          "indices must be signed integers, [tokens, keys of a token]");
  Attended result{output({q.dim(0), q.dim(1), 2 * half}, q.dtype()).expand_dims(2)};
  if (lse) result.lse = output({q.dim(0), q.dim(1)}, f32).expand_dims(2);
  work(cast(indices.numel(), i64) * q.dim(1) * (2 * (key_size + 2 * half)),
       2 * (cast(q.numel(), i64) + result.out.numel() + cache.numel()));
  cache = cache.merge_axes(0, cache.rank() - 1);
  if (size_of(cache.dtype()) == 1) unpack(cache, indices, q.dtype());
  require(cache.dim(1) == key_size, "the cache must be [keys, 576], or pages of them");
  const Tensor keys = cache.expand_dims(1).expand_dims(1);
  attend(q.expand_dims(2), keys, {indices, {}, keys}, scale, result);
}

}  // namespace

void add_mla_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("mla_decode", mla_decode, {"q", "cache", "page_table", "lengths", "scale"}));
  library.push_back(
      define("sparse_mla", sparse_mla, {"q", "cache", "indices", "scale", {"lse", false}}));
}

}  // namespace kiln::kernels
