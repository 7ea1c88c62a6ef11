#include "kernels/attention/problem.h"

#include <cmath>
#include <numbers>

#include "dsl/batch_invariance.h"
#include "kernels/common.h"

namespace kiln::kernels::detail {
namespace {

constexpr double greatest_f32 = std::numeric_limits<float>::max();

Value start_of(const Tensor& starts, const Value& index, const Value& total) {
  return cast(clamp(load(starts[index]), 0, total), index_type());
}

/// The first number below `end` for which `holds` is false, where it is false from some number on.
Value partition_point(const Value& end, const std::function<Value(const Value&)>& holds) {
  Var low = 0, high = cast(end, index_type());
  for (auto _ : loop()) {
    leave_if(low >= high);
    const Value middle = (low + high) >> 1, is_before = holds(middle);
    low = where(is_before, middle + 1, low);
    high = where(is_before, high, middle);
  }
  return low;
}

/// Whether the scale can wait for the exponentials, where it costs nothing. It would meet the
/// masks' infinities there, so it must be far from 0.
bool defers_scale(const AttentionOptions& options) {
  const double size = std::abs(*options.scale);
  return !options.score && size > 0x1p-64 && size < 0x1p64;
}

/// The launch's blocks share out the rows from `begin` up to `end`.
void fill_rows(const Filling& filling, const Value& begin, const Value& end) {
  const Tensor x = filling.output[0];
  const Shape tile{32, 64};
  const Value heads = x.dim(0), count = heads * cdiv(end - begin, tile[0]);
  for (Value i : range(block(), count, block_count())) {
    const Value row = begin + i / heads * tile[0];
    for (Value column : range(0, x.dim(2), tile[1]))
      store(x.window(tile, {i % heads, row, column}), cast(filling.value, x.dtype()),
            {.mask = row + iota(tile, 0) < end});
  }
}

}  // namespace

void fill_outside(const Tensor& starts, const Filling& filling) {
  const Value total = filling.output.dim(2);
  fill_rows(filling, 0, start_of(starts, 0, total));
  fill_rows(filling, start_of(starts, starts.dim(0) - 1, total), total);
}

ScorePlace Scoring::place(const Value& query, const Value& key) const {
  const Value shift = options.align_end ? sequence.keys - sequence.queries : 0;
  return {sequence.index, head, query + shift, key};
}

KeyRange Scoring::visible(const Value& query) const {
  const Value own = place(query, {}).query;
  KeyRange range = options.keys ? options.keys(place(query, {})) : KeyRange{};
  range.end = range.end.defined() ? minimum(range.end, sequence.keys) : sequence.keys;
  const auto reach = [&](int64_t places) {
    return places == 0 ? Value(0) : minimum(sequence.keys + sequence.queries, places);
  };
  if (options.reach_right) range.end = minimum(range.end, own + reach(*options.reach_right) + 1);
  if (!options.reach_left) return range;
  const Value first = own - reach(*options.reach_left);
  return {range.begin.defined() ? maximum(range.begin, first) : first, range.end};
}

TileRange Scoring::key_tiles(const Value& query, const Value& count, int64_t width) const {
  const Value begin = visible(query).begin;
  const Value end = visible(minimum(query + count, sequence.queries) - 1).end;
  return {begin.defined() ? maximum(begin, 0) / width : 0, (maximum(end, 0) + width - 1) / width};
}

TileRange Scoring::query_tiles(const Value& key, int64_t width, int64_t count) const {
  const Value all = where(key < sequence.keys, cdiv(sequence.queries, count), 0);
  const auto is_before = [&](const Value& i) {
    return visible(minimum((i + 1) * count, sequence.queries) - 1).end <= key;
  };
  const auto is_not_after = [&](const Value& i) { return visible(i * count).begin < key + width; };
  return {options.reach_right || options.keys ? partition_point(all, is_before) : 0,
          visible(0).begin.defined() ? partition_point(all, is_not_after) : all};
}

Value Scoring::misses_any(const Value& query, const Value& count, const Value& key,
                          int64_t width) const {
  const Value begin = visible(minimum(query + count, sequence.queries) - 1).begin;
  const Value past_end = key + width > visible(query).end;
  return begin.defined() ? past_end || key < begin : past_end;
}

Value Scoring::logits(const Value& products, const Value& query, const Value& key) const {
  if (defers_scale(options)) return *options.scale < 0 ? -products : products;
  // Never fused, so that every launch of the backward pass finds the very same logits.
  const Value scores = multiply(products, *options.scale, {});
  return options.score ? options.score(scores, place(query, key)) : scores;
}

Value Scoring::masked(const Value& logits, const Value& query, const Value& key,
                      const Value& needed) const {
  Var result = logits;
  for (auto _ : when(needed)) {
    const auto [begin, end] = visible(query);
    result = where(begin.defined() ? key >= begin && key < end : key < end, logits, -infinity);
  }
  return result;
}

double log2_scale(const AttentionOptions& options) {
  return std::numbers::log2e * (defers_scale(options) ? std::abs(*options.scale) : 1);
}

Value Scoring::sink() const {
  return options.sinks ? cast(gather(*options.sinks, {head}), f32) * std::numbers::log2e : Value();
}

Problem::Problem(const Tensor& queries, const Tensor& keys, const Tensor& values,
                 AttentionOptions given)
    : options(std::move(given)) {
  const int rank = is_packed() ? 3 : 4;
  require(queries.rank() == rank && keys.rank() == rank && values.rank() == rank,
          is_packed() ? "packed q, k and v must be [tokens, heads, size]"
                      : "q, k and v must be [batch, heads, length, size]");
  q = unpacked(queries), k = unpacked(keys), v = unpacked(values);
  const DType type = q.dtype();
  require(k.dtype() == type && v.dtype() == type, "q, k and v must have one type");
  require(type == bf16 || type == f16 || type == f32 || type == e4m3,
          "q, k and v must be bf16, f16, f32 or e4m3");
  require(k.dim(0) == q.dim(0) && v.dim(0) == q.dim(0), "the batch sizes of q, k and v differ");
  require(k.dim(1) == v.dim(1), "the head counts of k and v differ");
  require(q.dim(1) == q.dim(1) / maximum(k.dim(1), 1) * k.dim(1),
          "the head count of k and v must divide that of q");
  require(k.dim(2) == v.dim(2), "the lengths of k and v differ");
  require(q.dim(3) == k.dim(3), "the head sizes of q and k differ");
  const int64_t size = specialize(q.dim(3)), out_size = specialize(v.dim(3));
  require(std::min(size, out_size) >= 1 && std::max(size, out_size) <= 512,
          "a head size must be from 1 to 512");
  key_size = cdiv(size, 32) * 32, value_size = cdiv(out_size, 32) * 32;
  int64_t more = 0;
  if (options.more_q && options.more_k) {
    for (const Tensor& x : {*options.more_q, *options.more_k})
      require(x.rank() == rank && x.dtype() == type, "rotary parts must have q's rank and type");
    more_q = unpacked(*options.more_q), more_k = unpacked(*options.more_k);
    more = specialize(more_q.dim(3)), more_size = cdiv(more, 32) * 32;
    require(more >= 1 && size + more <= 512, "a head size must be from 1 to 512");
    require_shape(more_q, {q.dim(0), q.dim(1), q.dim(2), more}, "q and its rotary part differ");
    require_shape(more_k, {k.dim(0), where(more_k.dim(1) == 1, 1, k.dim(1)), k.dim(2), more},
                  "k's rotary part must have k's tokens, its heads or one, and the size of q's");
  }
  require(!options.more_q == !options.more_k, "q and k must both have more columns, or neither");
  options = resolved(options, q.dim(1), size + more);
  require(is_packed() || !options.key_starts, "key_starts needs query_starts");
  if (!is_packed()) return;
  if (!options.key_starts) options.key_starts = options.query_starts;
  for (const Tensor& starts : {*options.query_starts, *options.key_starts}) {
    require(starts.rank() == 1 && is_integer(starts.dtype()), "starts must be a list of integers");
    require(starts.dim(0) >= 1 && starts.dim(0) == options.query_starts->dim(0),
            "query_starts and key_starts must each have one entry more than there are sequences");
  }
}

Tensor Problem::unpacked(const Tensor& x) const {
  if (!is_packed()) return x;
  return (x.rank() == 2 ? x.transpose() : x.permute({1, 0, 2})).expand_dims(0);
}

Value Problem::sequence_count() const {
  return is_packed() ? options.query_starts->dim(0) - 1 : q.dim(0);
}

Value Problem::planned_batch() const { return batch_invariant() ? invariant_batch : q.dim(0); }

Value Problem::most_keys_seen() const {
  const Value keys = k.dim(2), queries = cast(q.dim(2), i64);
  if (!options.reach_right) return keys;
  if (options.reach_left)
    return minimum(keys, queries + *options.reach_left + *options.reach_right);
  return options.align_end ? keys : minimum(keys, queries + *options.reach_right);
}

Sequence Problem::sequence(const Value& index) const {
  if (!is_packed()) return {index, index, 0, q.dim(2), 0, k.dim(2)};
  const auto span = [&](const Tensor& starts, const Value& total) {
    const Value first = start_of(starts, index, total);
    return std::pair(first, maximum(start_of(starts, index + 1, total) - first, 0));
  };
  const auto [first_query, queries] = span(*options.query_starts, q.dim(2));
  const auto [first_key, keys] = span(*options.key_starts, k.dim(2));
  return {index, 0, first_query, queries, first_key, keys};
}

void Problem::check_starts_and_fill(const std::vector<Filling>& by_query,
                                    const std::vector<Filling>& by_key) const {
  if (!is_packed()) return;
  const auto cover = [](const Tensor& starts, const char* name, const Value& total,
                        const std::vector<Filling>& outputs) {
    check_offsets(starts, name, total);
    for (const Filling& filling : outputs) fill_outside(starts, filling);
  };
  launch({.grid = sm_count(), .warps = 8}, [&] {
    cover(*options.query_starts, "query_starts", q.dim(2), by_query);
    cover(*options.key_starts, "key_starts", k.dim(2), by_key);
  });
}

Tensor Problem::queries_of(const Tensor& x, const Sequence& at, const Value& head, const Value& row,
                           const Shape& shape, const Value& column) const {
  return keys_of(x, {.batch = at.batch, .first_key = at.first_query, .keys = at.queries}, head, row,
                 shape, column);
}

Tensor Problem::keys_of(const Tensor& x, const Sequence& at, const Value& head, const Value& row,
                        const Shape& shape, const Value& column) const {
  if (!is_packed()) return x.window(shape, {at.batch, head, row, column});
  // In this form, TMA can enforce the end.
  return x[0][head]
      .slice(0, 0, at.first_key + at.keys)
      .window(shape, {maximum(at.first_key + row, 0), column});
}

Value Problem::tile_count(const Tensor& x, int64_t size) const {
  return is_packed() ? x.dim(2) / size + sequence_count() : cdiv(x.dim(2), size);
}

// Sequence s takes the numbers from start(s) / size + s on, which leaves it enough.
std::pair<Value, Value> Problem::locate(const std::optional<Tensor>& starts, const Value& batch,
                                        const Value& tile, int64_t size) const {
  if (!starts) return {batch, tile * size};
  const auto first_tile = [&](const Value& s) {
    return start_of(*starts, s, maximum(q.dim(2), k.dim(2))) / size + s;
  };
  const Value low = partition_point(sequence_count() - 1,
                                    [&](const Value& s) { return first_tile(s + 1) <= tile; });
  const Value skipped = tile - first_tile(low);
  return {low, where(skipped < 0, maximum(q.dim(2), k.dim(2)), skipped * size)};
}

bool Problem::masks_last_tile_only(int64_t rows, int64_t keys) const {
  return !hides_keys() || (!options.reach_left && !options.keys && options.reach_right == 0 &&
                           !options.align_end && keys % rows == 0);
}

bool Problem::suits_warpgroups() const {
  const bool fp8 = q.dtype() == e4m3;
  return target().wgmma && q.dtype() != f32 && !(fp8 && is_packed()) &&
         has_aligned_rows({q, k, fp8 ? k : v});
}

bool Problem::suits_tensor_memory() const {
  return target().tensor_memory && size_of(q.dtype()) == 2 && has_aligned_rows({q, k, v});
}

void Problem::declare_work(int products, int passes) const {
  const Value sizes = q.dim(3) + v.dim(3) + more_size,
              rows = cast(q.dim(0) * q.dim(1), i64) * q.dim(2);
  const Value keys = is_packed() ? k.dim(2) / maximum(sequence_count(), 1) : k.dim(2);
  work(rows * keys * sizes * products / (options.causal ? 2 : 1),
       (rows * sizes + k.numel() + v.numel()) * passes * size_of(q.dtype()));
}

AttentionOptions resolved(AttentionOptions options, const Value& heads, int64_t head_size) {
  require(options.window.value_or(1) > 0, "the window must be positive; for none, leave it out");
  require(options.reach_left.value_or(0) >= 0 && options.reach_right.value_or(0) >= 0,
          "a reach must not be negative; for no limit, leave it out");
  constexpr int64_t far = std::numeric_limits<int32_t>::max();
  for (std::optional<int64_t>* reach : {&options.reach_left, &options.reach_right})
    if (options.window || *reach)
      *reach = std::min({reach->value_or(far), options.window.value_or(far) - 1, far});
  if (options.causal) options.reach_right = 0;
  if (!options.scale) options.scale = 1 / std::sqrt(static_cast<double>(head_size));
  require(std::abs(*options.scale) <= greatest_f32, "the scale must be finite in f32");
  if (options.sinks) require_shape(*options.sinks, {heads}, "sinks must be [heads]");
  return options;
}

// One choice for all of them keeps a bundle's branches few.
bool has_aligned_rows(const std::vector<Tensor>& tensors) {
  Value aligned = true;
  for (const Tensor& x : tensors) {
    if (!x.is_contiguous(-1)) return false;
    aligned = aligned && x.misalignment() == 0 && x.numel() > 0;
    for (int axis = 0; axis + 1 < x.rank(); ++axis) {
      if (!x.has_stride(axis)) return false;
      const Value stride = x.stride(axis);
      aligned =
          aligned && (x.dim(axis) == 1 || (stride > 0 && stride % (16 / size_of(x.dtype())) == 0));
    }
  }
  return choose(aligned);
}

AttentionOptions with_biases(AttentionOptions options, const Tensor& q,
                             std::optional<double> softcap, const std::optional<Tensor>& alibi) {
  const MathOptions math = math_for(q.dtype());
  if (alibi && q.rank() > 1) require_shape(*alibi, {q.dim(1)}, "alibi must be [heads]");
  require(!softcap || (*softcap > 1 / greatest_f32 && *softcap <= greatest_f32),
          "softcap must be positive and finite in f32; for none, leave it out");
  if (!softcap && !alibi) return options;
  options.score = [=](const Value& scores, const ScorePlace& at) {
    const Value capped = softcap ? *softcap * tanh(scores * (1 / *softcap), math) : scores;
    if (!alibi) return capped;
    return capped - cast(gather(*alibi, {at.head}), f32) * abs(cast(at.query - at.key, f32));
  };
  return options;
}

}  // namespace kiln::kernels::detail
