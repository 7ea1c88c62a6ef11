#include "kernels/rows/radix_select.h"

#include "kernels/reduction.h"

namespace kiln::kernels::detail {
namespace {

using Chunk = Candidates::Chunk;

/// Each thread holds one run of a chunk, which makes for a short scan.
Value in_runs(const Value& x) {
  const int threads = 32 * current_role().warps;
  const int64_t run = x.dim(0) / threads;
  return arrange(x, {x.shape(), Layout({threads, run}, {run, 1})});
}

/// A cluster's blocks take consecutive parts of the sequence.
void for_own_chunks(const Candidates& candidates,
                    const std::function<void(const Value& keys, const Chunk&)>& body) {
  const Value each = cdiv(candidates.chunks, cluster_size()), first = cluster_rank() * each;
  for (Value i : range(first, minimum(first + each, candidates.chunks))) {
    const Chunk chunk = candidates.chunk(i);
    body(radix_key(chunk.elements), chunk);
  }
}

Value cluster_sum(const Value& x) {
  return cluster_size() == 1 ? x : sum(expand_dims(x, 0), 0, {.cluster = true});
}

/// The sum of a scalar over the cluster's earlier blocks.
Values sums_before(const Values& scalars) {
  if (cluster_size() == 1) return Values(scalars.size(), cast(0, index_type()));
  const int64_t count = std::ssize(scalars);
  const Value is_later = iota({1, cluster_size()}, 1) > cluster_rank();
  const Value all = cluster_sum(where(is_later, tile_of({count, 1}, scalars, index_type()), 0));
  Values own;
  for (const Value& part : split(slice(all, 1, cluster_rank(), 1), 0, count))
    own.push_back(reshape(part, {}));
  return own;
}

/// The k greatest elements are those whose `key >> shift` is above `prefix`, and the first `ties`
/// of those where it is equal.
struct Threshold {
  Value prefix, shift, ties;
  Value own_above, own_equal;  ///< How many of this block's elements are so.
};

/// Fixes one byte of the k-th greatest key after another, each by a histogram of the elements that
/// have the bytes before it.
Threshold find_threshold(const Candidates& candidates, int k) {
  constexpr int bins = 256;
  const int bits = 8 * size_of(candidates.type);
  const DType key_type = bits == 64 ? u64 : u32, count_type = index_type();
  const Tensor counts = shared({bins}, count_type, "histogram");
  Var prefix = cast(0, key_type), shift = cast(bits, key_type);
  Var ties = cast(k, count_type), own_above = cast(0, count_type), own_equal = cast(0, count_type);
  for (auto _ : loop()) {
    shift -= 8;
    store(counts, 0);
    for_own_chunks(candidates, [&](const Value& keys, const Chunk& chunk) {
      const Value bin = (keys >> shift) - (prefix << 8);
      atomic_add(
          elements(counts, {cast(bin, i32)}), 1,
          {.mask = chunk.is_valid && bin < bins, .order = Order::relaxed, .scope = Scope::block});
    });
    const Value own = load(counts), all = cluster_sum(own);
    const Value from_here = cumsum(all, 0, /*reverse=*/true), is_above = from_here < ties;
    const Value is_it = !is_above && from_here - all < ties;
    const Values found =
        reduce({where(is_it, arange(bins), 0), where(is_above, all, 0), where(is_it, all, 0),
                where(is_above, own, 0), where(is_it, own, 0)},
               0, {0, 0, 0, 0, 0}, add_each);
    prefix = prefix << 8 | cast(found[0], key_type);
    ties -= found[1], own_above += found[3], own_equal = found[4];
    leave_if(shift == 0 || found[2] == ties);
  }
  return {prefix, shift, ties, own_above, own_equal};
}

}  // namespace

Value radix_key(const Value& x) {
  const int bits = 8 * size_of(x.dtype());
  const DType type = bits == 64 ? u64 : u32;
  if (x.dtype() == boolean) return cast(x, type);
  const Value raw = cast(bitcast(x, bits == 8 ? u8 : bits == 16 ? u16 : type), type);
  const Value sign = cast(1, type) << (bits - 1);
  if (!is_float(x.dtype())) return is_signed(x.dtype()) ? raw ^ sign : raw;
  return where(isnan(x), sign | (sign - 1), where(raw > sign, sign + sign - raw, raw | sign));
}

void radix_select(const Candidates& candidates, int k, const Tensor& chosen) {
  const Threshold t = find_threshold(candidates, k);
  const Values earlier = sums_before({t.own_above, t.own_equal});
  Var above = earlier[0], equal = earlier[1];
  for_own_chunks(candidates, [&](const Value& keys, const Chunk& chunk) {
    const Value bytes = keys >> t.shift, counts = chunk.is_valid && bytes >= t.prefix;
    // One scan counts both kinds, in the two halves of a word.
    const Value ones = in_runs(where(counts, where(bytes > t.prefix, 1, 1 << 16), 0));
    const Value total = sum(ones);
    for (auto _ : when(total != 0)) {
      const Value before = cumsum(ones, 0) - ones, ties = equal + (before >> 16);
      const Value slot = above + (before & 0xffff) + minimum(ties, t.ties);
      scatter(chosen, {slot}, chunk.indices, {.mask = ones == 1 || (ones != 0 && ties < t.ties)});
    }
    above += total & 0xffff, equal += total >> 16;
  });
}

}  // namespace kiln::kernels::detail
