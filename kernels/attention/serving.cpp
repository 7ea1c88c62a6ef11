// Attention as a server needs it: one call for a batch that mixes long prompts with single new
// tokens, over a paged cache that may hold fp8.

#include <bit>

#include "dsl/launch_early.h"
#include "kernels/attention/jobs.h"
#include "kernels/attention/key_split.h"
#include "kernels/attention/row_tile.h"
#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using namespace detail;
using Optional = std::optional<Tensor>;

struct Tiles {
  int64_t rows, keys;
  int warps, occupancy;
};

/// Where tokens are few, reading the cache takes the time, and a second block on an SM helps.
Tiles choose_tiles(const Tensor& q, const Tensor& k, const Tensor& v, const Value& sequences) {
  const int64_t size = std::max(specialize(q.dim(2)), specialize(v.dim(3)));
  if (q.dtype() == f32) return {32, size <= 128 ? 32 : 16, 4, 0};
  if (!target().wgmma) return {size > 128 ? 32 : 64, 32, 4, 0};
  const bool is_long =
      batch_invariant() || choose(q.dim(0) * (q.dim(1) / k.dim(1)) > 32 * sequences);
  const int64_t rows = tunable("rows", {64, 128}, is_long ? 128 : 64);
  const int64_t keys = tunable("keys", {64, 128}, rows > 64 && size <= 128 ? 128 : 64);
  return {rows, keys, static_cast<int>(rows / 16), rows == 64 && size * keys <= 128 * 64 ? 2 : 0};
}

/// A checked call, as its launches see it.
struct Serving {
  Value heads() const { return k.dim(1); }
  Value group() const { return q.dim(1) / heads(); }
  /// What the tensor cores multiply. One instruction widens fp8 to f16, and four to bf16.
  DType type() const { return k.dtype() != q.dtype() && q.dtype() == bf16 ? f16 : q.dtype(); }
  SoftmaxOptions softmax() const {
    return {log2_scale(options), type(), target().wgmma ? 4 : 1, /*tight=*/true};
  }

  /// Some of a job's rows of x[tokens, heads, size].
  Tensor rows_of(const Tensor& x, const Job& job, const Value& head, const Shape& shape,
                 const Value& first = 0) const {
    const Value row = job.top + first + arange(shape[0]);
    const Value token =
        where(row < job.sequence.queries * group(), job.sequence.first_query + row / group(), -1);
    return x.flatten(0, 1)
        .tile({1, shape[1]}, {0, 0})
        .take(0, token * q.dim(1) + head * group() + row % group());
  }

  /// Tile `j` of the keys or values. What no query sees may be NaN, so it reads as zeros.
  Value fetch(const Tensor& cache, const Scoring& scoring, const Value& head, const Value& j,
              int64_t count) const {
    const Sequence& at = scoring.sequence;
    const int64_t width = cdiv(specialize(cache.dim(3)), 32) * 32;
    const Value begin = scoring.visible(0).begin, key = j * count + arange(count);
    const Value pages = table.pages_of(
        at.index, key, begin.defined() ? key >= begin && key < at.keys : key < at.keys);
    return cast(load(table.rows_of(cache, head, pages, key, 0, width)), type());
  }

  Tensor q, k, v;
  PageTable table;
  AttentionOptions options;
  Optional k_scale, v_scale;
  Attended result;
};

void attend(const Serving& s, const Job& job, const Value& head, const Tiles& t,
            const Tensor& partial, const Tensor& softmaxes) {
  const int64_t m = t.rows, n = t.keys, e = cdiv(specialize(s.v.dim(3)), 32) * 32;
  const RowTile tile(job.top, m, s.group());
  const Scoring scoring{s.options, job.sequence, head * s.group() + tile.row % s.group()};
  const auto scaled = [&](const Value& x, const Optional& scale) {
    return scale ? x * cast(load((*scale)[head]), f32) : x;
  };

  Value queries = load(s.rows_of(s.q, job, head, {m, cdiv(specialize(s.q.dim(2)), 32) * 32}));
  Value unit = scaled(cast(1, f32), s.k_scale);
  if (s.type() != queries.dtype()) {
    // A power of two brings each row into f16's range, and so rounds nothing that counts.
    const Value size = maximum(max(abs(widen(queries)), 1, keep_dims), 0x1p-100);
    const Value power = bitcast(bitcast(size, u32) >> 23 << 23, f32) * 0x1p-14;
    queries = cast(widen(queries) * (1 / power), s.type());
    unit = unit * power;
  }
  OnlineSoftmax softmax(m, s.softmax());
  if (s.options.sinks) softmax.restart(where(job.share == 0, scoring.sink(), -infinity));
  const auto products = [&](const Value& j) {
    const Value plain = mma(queries, transpose(s.fetch(s.k, scoring, head, j, n)));
    return s.k_scale || s.type() != s.q.dtype() ? plain * unit : plain;
  };
  const auto values = [&](const Value& j) { return s.fetch(s.v, scoring, head, j, n); };
  const Walk walk{
      KeySplit::share_of(scoring.key_tiles(tile.first, tile.count, n), job.share, job.shares)};
  const Value sums =
      tile.attend(scoring, walk, {products, values, n, e}, softmax, {.may_lag = m > 64});

  const Value out = sums * scaled(softmax.normaliser(), s.v_scale);
  for (auto _ : when(job.shares == 1)) {
    store(s.rows_of(s.result.out, job, head, {m, e}), cast(out, s.q.dtype()));
    if (s.result.lse)
      store(s.rows_of(s.result.lse->expand_dims(2), job, head, {m, 1}), softmax.log_sum_exp());
  }
  for (auto _ : otherwise()) {
    const AccessOptions real{.mask = tile.query < job.sequence.queries};
    store(partial.tile({m, e}, {head, job.part, 0, 0}), out, real);
    store(softmaxes.tile({m, 2}, {head, job.part, 0, 0}),
          where(iota({1, 2}, 1) == 0, softmax.level(), softmax.total()), real);
  }
}

/// The blocks of a tile's shares take its rows in turn.
void join(const Serving& s, const Job& job, const Value& head, const Tensor& partial,
          const Tensor& softmaxes, bool has_many_shares) {
  const auto width = static_cast<int64_t>(std::bit_ceil<uint64_t>(specialize(s.v.dim(3))));
  const int64_t rows = has_many_shares ? 1 : 2, lines = 16 / rows;
  const Value count = minimum(job.sequence.queries * s.group() - job.top, partial.dim(2));
  const auto own = [&](const Tensor& x) {
    return x[head].slice(0, job.part - job.share, job.shares).slice(1, 0, count);
  };
  for (Value i : range(job.share, cdiv(count, rows), maximum(job.shares, 1))) {
    const auto [out, lse] =
        KeySplit::join_rows(own(partial), own(softmaxes), i, {rows, lines, width}, s.softmax());
    store(s.rows_of(s.result.out, job, head, {rows, width}, i * rows), cast(out, s.q.dtype()));
    if (s.result.lse)
      store(s.rows_of(s.result.lse->expand_dims(2), job, head, {rows, 1}, i * rows),
            expand_dims(lse, 1));
  }
}

void attention_paged(Tensor q, Tensor k, Tensor v, Tensor page_table, Tensor lengths,
                     Tensor query_starts, bool causal, std::optional<double> scale,
                     std::optional<int64_t> window, std::optional<double> softcap, Optional alibi,
                     Optional sinks, Optional k_scale, Optional v_scale, bool lse) {
  require(q.rank() == 3, "q must be [tokens, heads, size]");
  require(q.dtype() == bf16 || q.dtype() == f16 || q.dtype() == f32, "q must be bf16, f16 or f32");
  check_cache(k, v, q.dtype());
  require(q.dim(1) > 0 && q.dim(1) % k.dim(1) == 0,
          "the head count of the cache must divide that of q");
  require(k.dim(3) == q.dim(2), "the head sizes of q and the cache differ");
  const AttentionOptions options{
      .causal = causal, .align_end = true, .scale = scale, .window = window, .sinks = sinks};
  Serving s{q,
            k,
            v,
            {page_table, lengths, k},
            resolved(with_biases(options, q, softcap, alibi), q.dim(1), specialize(q.dim(2))),
            for_each_head(k_scale, k),
            for_each_head(v_scale, k)};
  s.table.check_starts(query_starts);
  s.result.out = output({q.dim(0), q.dim(1), v.dim(3)}, q.dtype());
  if (lse) s.result.lse = output({q.dim(0), q.dim(1)}, f32);

  const Tiles t = choose_tiles(q, k, v, s.table.sequences());
  const Jobs jobs(s.options, s.table, query_starts, q.dim(0), s.heads(), s.group(), t.rows,
                  target().sms * std::max(t.occupancy, 1));
  const Tensor partial = workspace({s.heads(), jobs.parts(), t.rows, specialize(v.dim(3))}, f32);
  const Tensor softmaxes = workspace({s.heads(), jobs.parts(), t.rows, 2}, f32);
  const auto body = [&] {
    const Job job = jobs.job(block() / s.heads());
    for (auto _ : when(job.shares > 0)) attend(s, job, block() % s.heads(), t, partial, softmaxes);
  };
  const LaunchOptions main{
      .grid = jobs.count() * s.heads(), .warps = t.warps, .occupancy = t.occupancy};
  // Long launches are left for the compiler to make persistent.
  t.rows > 64 ? launch(main, body) : launch_early(main, body);

  // The checks need nothing of the main launch, so they run while that ends.
  const Grid grid{maximum(jobs.parts(), maximum(s.table.sequences(), 1)), 1 + s.heads()};
  launch({.grid = grid, .warps = 4, .stages = 1, .dependent = true}, [&] {
    for (auto _ : when(block(1) == 0)) jobs.check();
    wait_for_previous_launch();
    start_next_launch();
    for (auto _ : when(block(1) > 0 && block() < jobs.parts()))
      join(s, jobs.of_part(block()), block(1) - 1, partial, softmaxes, jobs.are_few());
    for (auto _ : when(block(1) == 0)) {
      fill_outside(query_starts, {s.result.out.permute({1, 0, 2}).expand_dims(0)});
      if (lse)
        fill_outside(query_starts,
                     {s.result.lse->transpose().expand_dims(0).expand_dims(3), -infinity});
    }
  });
}

}  // namespace

void add_serving_kernels(std::vector<Kernel>& library) {
  library.push_back(define("attention_paged", attention_paged,
                           {"q",
                            "k",
                            "v",
                            "page_table",
                            "lengths",
                            "query_starts",
                            {"causal", true},
                            "scale",
                            "window",
                            "softcap",
                            "alibi",
                            "sinks",
                            "k_scale",
                            "v_scale",
                            {"lse", false}}));
}

}  // namespace kiln::kernels
