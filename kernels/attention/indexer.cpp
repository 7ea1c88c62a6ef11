// DeepSeek's lightning indexer, which chooses the keys of `sparse_mla`. A key's score for a token
// is the sum over heads of `weight * relu(q . k)`.

#include <bit>

#include "dsl/launch_early.h"
#include "kernels/activations.h"
#include "kernels/families.h"
#include "kernels/map.h"
#include "kernels/rows/radix_select.h"

namespace kiln::kernels {
namespace {

using namespace detail;
using Optional = std::optional<Tensor>;

/// The keys that each token may choose from.
struct Choices {
  Value count() const { return page_table ? page_table->dim(1) * page_size : slots; }

  std::pair<Value, Value> range_of(const Value& token) const {
    const auto bound = [&](const Optional& x, const Value& otherwise) {
      return x ? cast(clamp(gather(*x, {token}), 0, count()), index_type()) : otherwise;
    };
    return {bound(begins, cast(0, index_type())), bound(ends, count())};
  }

  Value slot_of(const Value& token, const Value& key) const {
    if (!page_table) return key;
    return cast(gather(*page_table, {token, key / page_size}), index_type()) * page_size +
           key % page_size;
  }

  void check_range(const Value& token) const {
    for (const auto& [x, name] : {std::pair(begins, "begins"), {ends, "ends"}}) {
      if (!x) continue;
      const Value given = load((*x)[token]);
      check(given >= 0 && given <= count(), name + std::string("[{}] is {}, but there are {} keys"),
            {token, given, count()});
    }
    if (!page_table) return;
    const auto [begin, end] = range_of(token);
    for (Value first : range(begin / page_size, cdiv(end, page_size), 256)) {
      const Value place = first + arange(256), page = gather(*page_table, {token, place});
      check(place * page_size >= end || (page >= 0 && page < slots / page_size),
            "page_table[{}][{}] is {}, but the cache has {} pages",
            {token, place, page, slots / page_size});
    }
  }

  Optional begins, ends, page_table;
  Value slots;
  int64_t page_size;
};

void find_scores(const Tensor& q, const Tensor& k, const Tensor& weights, const Optional& k_scale,
                 const Choices& choices, const Tensor& scores) {
  const int64_t heads = specialize(q.dim(1)), size = cdiv(specialize(q.dim(2)), 32) * 32;
  const auto padded = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(heads, 8)));
  // Tokens share a tile of keys unless each has pages of its own.
  const int64_t tokens =
      choices.page_table || padded != heads ? 1 : std::min<int64_t>(8, 128 / heads);
  const int64_t keys = target().wgmma ? 128 : 64, columns = tokens * padded;
  const Value groups = cdiv(q.dim(0), tokens);
  const Value parts =
      clamp(4 * sm_count() / maximum(groups, 1), 1, cdiv(choices.count(), 8 * keys));
  launch({.grid = groups * parts, .warps = static_cast<int>(keys / 16)}, [&] {
    const Value first = (groups - 1 - block() / parts) * tokens;
    const auto own = [&](const Tensor& x, int64_t width) {
      return load(tokens == 1 ? x.tile({columns, width}, {first, 0, 0})
                              : x.flatten(0, 1).window({columns, width}, {first * heads, 0}));
    };
    const Value queries = own(q, size),
                weight = transpose(cast(own(weights.expand_dims(2), 1), f32));
    Value least = choices.count(), most = 0;
    for (int64_t t = 0; t < tokens; ++t) {
      const auto [begin, end] = choices.range_of(minimum(first + t, q.dim(0) - 1));
      least = minimum(least, begin), most = maximum(most, end);
    }
    const Value token = first + iota({1, tokens}, 1);
    const auto [begin, end] = choices.range_of(token);
    for (Value j : range(least / keys + block() % parts, cdiv(most, keys), parts)) {
      const Value key = j * keys + iota({keys, 1}, 0);
      const auto rows_of = [&](const Tensor& x, int64_t width) {
        if (!choices.page_table) return load(x.tile({keys, width}, {j, 0}));
        return load(
            x.tile({1, width}, {0, 0}).take(0, choices.slot_of(first, j * keys + arange(keys))));
      };
      const Value terms = relu_of(mma(rows_of(k, size), transpose(queries))) * weight;
      Value score = sum(reshape(terms, {keys, tokens, padded}), 2);
      if (k_scale) score = score * rows_of(k_scale->expand_dims(1), 1);
      store(scores.transpose().window({keys, tokens}, {j * keys, first}), score,
            {.mask = key >= begin && key < end});
    }
  });
}

void sparse_mla_indexer(Tensor q, Tensor k, Tensor weights, int top_k, Optional k_scale,
                        Optional begins, Optional ends, Optional page_table, bool gives_scores) {
  require(q.rank() == 3 && k.rank() == (page_table ? 3 : 2),
          "q must be [tokens, heads, size], and k [keys, size], or with page_table, pages of them");
  require(q.dtype() == k.dtype() && (q.dtype() == e4m3 || q.dtype() == bf16 || q.dtype() == f16),
          "q and k must both be e4m3, bf16 or f16");
  require(q.dim(2) == k.dim(-1), "the sizes of q and k differ");
  require(q.dim(1) >= 1 && q.dim(1) <= 128 && q.dim(2) >= 1 && q.dim(2) <= 128,
          "heads and their size must be from 1 to 128");
  require_float(weights);
  require_shape(weights, {q.dim(0), q.dim(1)}, "weights must be [tokens, heads]");
  require(top_k >= 1 && top_k <= 1 << 20, "top_k must be from 1 to 2^20");
  if (k_scale) {
    require(k_scale->dtype() == f32, "k_scale must be f32");
    require_shape(*k_scale, k.select(-1, 0).shape(), "k_scale must have an element for each key");
    k_scale = k_scale->flatten();
  }
  for (const Optional& x : {begins, ends, page_table})
    require(!x || is_integer(x->dtype()), "begins, ends and page_table must be integers");
  for (const Optional& x : {begins, ends})
    if (x) require_shape(*x, {q.dim(0)}, "begins and ends must be [tokens]");
  if (page_table)
    require_shape(*page_table, {q.dim(0), page_table->dim(-1)},
                  "page_table must have a row for each token");
  const int64_t page_size = page_table ? specialize(k.dim(1)) : 1;
  require(page_size > 0, "a page must hold a key");
  k = k.merge_axes(0, k.rank() - 1);
  require(k.dim(0) <= std::numeric_limits<int32_t>::max(), "there can be at most 2^31 - 1 keys");
  const Choices choices{begins, ends, page_table, k.dim(0), page_size};

  const Tensor indices = output({q.dim(0), top_k}, i32);
  const Values shape{q.dim(0), choices.count()};
  const Tensor scores = gives_scores ? output(shape, f32) : aligned_workspace(shape, f32);
  work(2 * cast(q.numel(), i64) * choices.count(), 0);
  if (gives_scores) map_elements({}, {scores}, [](const Values&) { return Values{-infinity}; });
  find_scores(q, k, weights, k_scale, choices, scores);

  launch_early({.grid = q.dim(0), .warps = 8, .stages = 1}, [&] {
    choices.check_range(block());
    const auto [begin, end] = choices.range_of(block());
    // Places past the end make up the number. Of equal scores the earlier wins, so they come last.
    const Value last = maximum(end, begin + top_k);
    const int64_t width = Candidates::width();
    const auto chunk = [&](const Value& i) {
      const Value first = (begin / 4 + i * (width / 4)) * 4, key = first + arange(width);
      const Value score = load(scores[block()].slice(0, 0, end).window({width}, {first}),
                               {.padding = -infinity, .mask = key >= begin});
      return Candidates::Chunk{score,
                               cast(where(key < end, choices.slot_of(block(), key), -1), i32),
                               key >= begin && key < last};
    };
    radix_select({f32, cdiv(last - begin / 4 * 4, width), chunk}, top_k, indices[block()]);
  });
}

}  // namespace

void add_indexer_kernels(std::vector<Kernel>& library) {
  library.push_back(define("sparse_mla_indexer", sparse_mla_indexer,
                           {"q",
                            "k",
                            "weights",
                            {"top_k", 2048},
                            "k_scale",
                            "begins",
                            "ends",
                            "page_table",
                            {"scores", false}}));
}

}  // namespace kiln::kernels
