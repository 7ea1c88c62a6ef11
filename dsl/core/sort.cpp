#include <bit>

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/memory.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

/// Signed integers in the order of `x`, equal for both zeros and for all NaNs.
Value sort_keys(const Value& x) {
  const DType type = size_of(x.dtype()) == 8 ? i64 : i32;
  if (x.dtype() == u32 || x.dtype() == u64) return cast(x, type) ^ lowest(type);
  if (!is_float(x.dtype())) return cast(x, type);
  const Value bits = bitcast(cast(x, working_type(x.dtype())), type), size = bits & highest(type);
  return where(isnan(x), highest(type), where(bits < 0, -size, size));
}

/// The element whose index on the last axis differs in the bit `distance`.
Value partner(const Value& x, int64_t distance) {
  const auto either = [](const Values& a, const Values& b) { return Values{a[0] ^ b[0]}; };
  const Value pairs = reshape(x, {-1, 2, distance});
  return reshape(pairs ^ reduce({pairs}, 1, {0}, either, keep_dims)[0], x.shape());
}

/// The indices that sort the last axis, by a bitonic network.
Value sorting_order(const Operand& x, bool descending) {
  Trace::at(x.where);
  if (x.rank() == 0) reject("sorting needs a tile, not {}", to_string(x));
  const int64_t count = x.dim(-1);
  const auto length = static_cast<int64_t>(std::bit_ceil<uint64_t>(count));
  Value keys = descending ? ~sort_keys(x) : sort_keys(x);
  Shape padding = x.shape();
  padding.back() = length - count;
  if (length > count)
    keys = concatenate({keys, full(padding, highest(keys.dtype()), keys.dtype())}, -1);
  const Value place = iota(keys.shape(), -1);
  Value indices = broadcast_to(place, keys.shape());
  for (int64_t run = 2; run <= length; run *= 2) {
    for (int64_t distance = run / 2; distance > 0; distance /= 2) {
      const Value other_keys = partner(keys, distance), other_indices = partner(indices, distance);
      const Value other_first =
          other_keys < keys || (other_keys == keys && other_indices < indices);
      const Value takes_other = other_first ^ ((place & distance) != 0) ^ ((place & run) != 0);
      keys = where(takes_other, other_keys, keys);
      indices = where(takes_other, other_indices, indices);
    }
  }
  return indices;
}

Sorted first_of(const Operand& x, const Value& order, int64_t count) {
  const Value indices = slice(order, -1, 0, count);
  return {take_along_axis(x, indices, -1), indices};
}

/// Takes the greatest element out, k times. No tile changes its layout, and no element is gathered.
Sorted pick_greatest(const Value& x, int64_t k) {
  const DType type = x.dtype(), working = working_type(type);
  const Value place = iota(x.shape(), -1), nowhere = highest(i32);
  Value keys = sort_keys(x);
  // Both zeros have one key, so a float's sign travels with its index.
  const Value is_negative =
      is_float(type) ? bitcast(cast(x, working), keys.dtype()) < 0 : Value(false);
  Value tags = broadcast_to(cast(place, i32) * 2 + is_negative, x.shape());
  Value top_keys = keys, top_tags = tags;
  for (int64_t rank = 0; rank < k; ++rank) {
    const Value key = max(keys, -1, keep_dims);
    const Value tag = min(where(keys == key, tags, nowhere), -1, keep_dims);
    top_keys = where(place == rank, key, top_keys);
    top_tags = where(place == rank, tag, top_tags);
    keys = where(tags == tag, lowest(keys.dtype()), keys);
    // No float has the lowest key, but an integer may.
    if (!is_float(type)) tags = where(tags == tag, nowhere, tags);
  }
  const Value key = slice(top_keys, -1, 0, k), tag = slice(top_tags, -1, 0, k);
  const Value sign = lowest(key.dtype());
  const Value values = is_float(type) ? bitcast(abs(key) | where((tag & 1) != 0, sign, 0), working)
                       : type == u32 || type == u64 ? key ^ sign
                                                    : key;
  return {cast(values, type), cast(tag >> 1, place.dtype())};
}

}  // namespace

Sorted sort(const Operand& x, bool descending) {
  const Value order = sorting_order(x, descending);
  return first_of(x, order, x.dim(-1));
}

Sorted top_k(const Operand& x, int64_t k) {
  Trace::at(x.where);
  if (x.rank() == 0 || k < 1 || k > x.dim(-1))
    reject("top_k: {} has no {} greatest elements", to_string(x), k);
  // A pick costs about as much as one of the network's steps.
  const int64_t bits = std::bit_width<uint64_t>(x.dim(-1) - 1);
  return k <= std::min<int64_t>(bits * (bits + 1) / 2, 16) ? pick_greatest(x, k)
                                                           : first_of(x, sorting_order(x, true), k);
}

Value histogram(const Operand& x, int64_t bins) {
  const Tensor counts = shared({bins}, i32, "histogram", x.where);
  store(counts, 0);
  atomic_add(elements(counts, {x}), 1,
             {.mask = x >= 0 && x < bins, .order = Order::relaxed, .scope = Scope::block});
  return load(counts);
}

}  // namespace kiln
