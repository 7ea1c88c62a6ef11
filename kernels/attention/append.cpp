// Writes new tokens' keys and values to a paged cache. On the way it rotates q and k, and rounds
// to the cache's type.

#include "dsl/launch_early.h"
#include "kernels/attention/page_table.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using namespace detail;
using Optional = std::optional<Tensor>;

/// The angles of one token, as [1, pairs]. Without them nothing rotates.
struct Rotation {
  Value cos, sin;
  bool interleaved = false;
};

/// Copies one token's [heads, size], rotated and divided by each head's `scale`.
void move(const Tensor& from, const Tensor& to, const Rotation& rotation, const Optional& scale) {
  constexpr int64_t heads = 16;
  const int64_t size = specialize(from.dim(1)),
                pairs = rotation.cos.defined() ? rotation.cos.dim(1) : 0;
  for (Value head : range(0, from.dim(0), heads)) {
    const auto get = [&](int64_t column, int64_t width) {
      return widen(load(from.window({heads, width}, {head, column})));
    };
    const auto put = [&](int64_t column, Value x) {
      if (scale) x = x / cast(load(scale->expand_dims(1).window({heads, 1}, {head, 0})), f32);
      store(to.window(x.shape(), {head, column}),
            size_of(to.dtype()) == 1 ? cast(x, to.dtype(), saturate) : cast(x, to.dtype()));
    };
    if (size > 2 * pairs) put(2 * pairs, get(2 * pairs, size - 2 * pairs));
    if (pairs == 0) continue;
    Values x = rotation.interleaved ? split(reshape(get(0, 2 * pairs), {heads, pairs, 2}), 2, 2)
                                    : Values{get(0, pairs), get(pairs, pairs)};
    for (Value& half : x) half = reshape(half, {heads, pairs});
    const Values y{x[0] * rotation.cos - x[1] * rotation.sin,
                   x[1] * rotation.cos + x[0] * rotation.sin};
    if (rotation.interleaved) {
      put(0, reshape(stack(y, 2), {heads, 2 * pairs}));
    } else {
      put(0, y[0]), put(pairs, y[1]);
    }
  }
}

void append_to_cache(Tensor q, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache,
                     Tensor page_table, Tensor lengths, Tensor query_starts, Optional cos,
                     Optional sin, bool interleaved, Optional k_scale, Optional v_scale) {
  require(q.dtype() == bf16 || q.dtype() == f16 || q.dtype() == f32, "q must be bf16, f16 or f32");
  require(k.dtype() == q.dtype() && v.dtype() == q.dtype(), "q, k and v must have one type");
  check_cache(k_cache, v_cache, q.dtype());
  require(q.rank() == 3, "q, k and v must be [tokens, heads, size]");
  require(q.dim(2) == k_cache.dim(3), "the head sizes of q and the cache differ");
  for (const auto& [x, cache] : {std::tie(k, k_cache), std::tie(v, v_cache)})
    require_shape(x, {q.dim(0), cache.dim(1), cache.dim(3)},
                  "k and v must have the tokens of q, and the heads and sizes of their caches");
  require(!cos == !sin, "give both cos and sin, or neither");
  if (cos) {
    for (const Tensor& x : {*cos, *sin}) require_float(x);
    require(cos->rank() == 2, "cos and sin must be [positions, pairs]");
    require_shape(*sin, cos->shape(), "cos and sin must be [positions, pairs]");
    require(cos->dim(1) >= 1 && 2 * cos->dim(1) <= q.dim(2),
            "cos has no pairs, or more than a head has");
  }
  const PageTable table(page_table, lengths, k_cache);
  table.check_starts(query_starts);
  k_scale = for_each_head(k_scale, k_cache), v_scale = for_each_head(v_scale, k_cache);
  const Tensor rotated = output(q.shape(), q.dtype(), {.in_place = true});

  const auto position_of = [&](const Value& sequence, const Value& token) {
    return table.length_of(sequence) - cast(load(query_starts[sequence + 1]) - token, index_type());
  };
  // A wrong call must stop before it writes to the cache.
  launch_early({.grid = maximum(table.sequences(), 1), .warps = 4, .stages = 1}, [&] {
    check_offsets(query_starts, "query_starts", q.dim(0));
    const Value begin = load(query_starts[block()]),
                count = load(query_starts[block() + 1]) - begin;
    for (auto _ : when(block() < table.sequences() && count > 0)) {
      const Value length = table.length_of(block());
      table.check_sequence(block(), position_of(block(), begin));
      check(length >= count, "lengths[{}] is {}, but it must count the {} new tokens",
            {block(), length, count});
      if (cos)
        check(length <= cos->dim(0), "lengths[{}] is {}, but cos has {} positions",
              {block(), length, cos->dim(0)});
    }
  });
  launch_early({.grid = q.dim(0), .warps = 4, .stages = 1}, [&] {
    const Value token = block();
    Var sequence = -1;
    for (Value i : range(cdiv(query_starts.dim(0), 512))) {
      const Tensor starts = query_starts.tile({512}, {i});
      sequence += sum(valid(starts) && load(starts) <= token);
    }
    for (auto _ : when(sequence >= 0 && sequence < table.sequences())) {
      const Value position = position_of(sequence, token),
                  page = table.pages_of(sequence, position, true);
      const auto angles = [&](const Optional& x) {
        return x ? cast(load(x->tile({1, specialize(x->dim(1))}, {position, 0})), f32) : Value();
      };
      const auto slot = [&](const Tensor& cache) {
        return cache[page].select(1, position % table.page_size());
      };
      const Rotation rotation{angles(cos), angles(sin), interleaved};
      move(q[token], rotated[token], rotation, {});
      move(k[token], slot(k_cache), rotation, k_scale);
      move(v[token], slot(v_cache), {}, v_scale);
    }
    for (auto _ : otherwise()) move(q[token], rotated[token], {}, {});
  });
}

}  // namespace

void add_append_kernels(std::vector<Kernel>& library) {
  library.push_back(define("append_to_cache", append_to_cache,
                           {"q",
                            "k",
                            "v",
                            "k_cache",
                            "v_cache",
                            "page_table",
                            "lengths",
                            "query_starts",
                            "cos",
                            "sin",
                            {"interleaved", false},
                            "k_scale",
                            "v_scale"}));
}

}  // namespace kiln::kernels
