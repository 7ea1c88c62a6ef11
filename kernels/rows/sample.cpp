// Draws a token from each row of logits, with no sort.
//
// Adding Gumbel noise to the logits and taking the greatest draws from their softmax, and does so
// for any subset. Each filter keeps the logits above some floor. That of min-p is known, that of
// top-k is found by bisection, and that of top-p rises past each draw that it would not have kept.

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

using Optional = std::optional<Tensor>;

/// The floats of a 16-bit or 32-bit type, numbered in rising order.
struct FloatOrder {
  DType type;

  DType bits() const { return size_of(type) == 2 ? i16 : i32; }
  Value flipped(const Value& n) const { return where(n < 0, n ^ highest(bits()), n); }
  Value rank(const Value& x) const { return cast(flipped(bitcast(cast(x, type), bits())), i64); }
  Value number(const Value& rank) const {
    return widen(bitcast(flipped(cast(rank, bits())), type));
  }
};

/// A floor that keeps the k greatest logits, and any that equal the last of them.
Value floor_of_top_k(Rows& rows, const Rows::Chunk& logits, const FloatOrder& order,
                     const Value& top, const Value& k) {
  // At least k logits reach `low`, or it is -infinity, and fewer reach `high`.
  Var low = order.rank(full(top.shape(), -infinity, f32));
  Var high = where(k > 0, order.rank(top) + 2, low + 1);
  for (auto _ : loop()) {
    leave_if(all(high - low <= 1));
    Values pivots;
    for (const int quarter : {1, 2, 3}) pivots.push_back(low + (high - low) * quarter / 4);
    const Values counts = rows.sums([&] {
      Values reach;
      for (const Value& pivot : pivots) reach.push_back(cast(logits() >= order.number(pivot), f32));
      return reach;
    });
    for (size_t i = 0; i < pivots.size(); ++i) {
      low = where(counts[i] >= k && pivots[i] < high, pivots[i], low);
      high = where(counts[i] <= k, minimum(high, maximum(pivots[i], low + 1)), high);
    }
  }
  return order.number(low);
}

/// Philox for each element would take most of the time. So it gives each row two keys, with which
/// MurmurHash3's finaliser scrambles the column twice.
Value gumbel(const std::array<Value, 4>& keys, const Value& column) {
  Value word = cast(column, u32);
  for (const Value& key : {keys[0], keys[1]}) {
    word = word + key;
    word = (word ^ word >> 16) * 0x85ebca6bU;
    word = (word ^ word >> 13) * 0xc2b2ae35U;
  }
  // The winner has a u near 0, where all 32 bits count and the hardware's log(1 - u) is too coarse.
  const Value u = minimum(cast(word, f32) * 0x1p-32 + 0x1p-33, 1 - 0x1p-24);
  return -log(where(u < 0x1p-6, u * (1 + u * (0.5 + u * (1.0 / 3))), -log(1 - u, fast)), fast);
}

Tensor sample(Tensor logits, Scalar<i64> seed, Optional temperature, Optional top_k, Optional top_p,
              Optional min_p) {
  const DType type = logits.dtype();
  require(type == f16 || type == bf16 || type == f32, "logits must be f16, bf16 or f32");
  require(logits.rank() > 0, "logits needs an axis of tokens");
  require(logits.dim(-1) > 0 && logits.dim(-1) <= 1 << 24, "a row must have 1 to 2^24 logits");
  require(!top_k || is_integer(top_k->dtype()), "top_k must hold integers");
  Tensor tokens = output(logits.select(-1, 0).shape(), i64);
  for (const Optional& setting : {temperature, top_k, top_p, min_p})
    if (setting && setting->rank() > 0)
      require_shape(*setting, tokens.shape(),
                    "a setting must have no axes, or an element for each row");
  const Tensor x = logits.merge_axes(0, logits.rank() - 1);

  for_rows(x, -1, [&](Rows& rows) {
    const auto own = [&](const Optional& setting, DType as, double otherwise) {
      return cast(!setting               ? Value(otherwise)
                  : setting->rank() == 0 ? load(*setting)
                                         : rows.load_each(*setting),
                  as);
    };
    const auto v = [&] { return widen(rows.load(x, -infinity)); };
    const Value heat = own(temperature, f32, 1), p = own(top_p, f32, 1), least = own(min_p, f32, 0);
    const Tensor place = rows.each(tokens);
    const Value top = rows.max(v), exists = valid(place), row = coords(place, 0);
    check(abs(top) < infinity || !exists, "row {} has a NaN, +infinity, or nothing but -infinity",
          {row});
    check((heat >= 0 && heat < infinity && p >= 0 && least >= 0 && least <= 1) || !exists,
          "row {}: temperature must be finite, min_p at most 1, and no setting negative", {row});
    const auto scaled = [&] { return (v() - top) * (1 / maximum(heat, 0x1p-100)); };

    const Value k = cast(clamp(own(top_k, i64, 0), 0, x.dim(1)), i32);
    const Value of_k =
        top_k ? floor_of_top_k(rows, v, {type}, top, where(k < x.dim(1), k, 0)) : -infinity;
    const auto mass = [&](const auto& counts) {
      return rows.sum([&] { return where(counts(v()), exp(scaled(), fast), 0); });
    };
    const Value budget =
        top_p ? where(p < 1, p * mass([&](const Value& y) { return y >= of_k; }), infinity)
              : infinity;
    const Value floor = maximum(where(least > 0, top + heat * log(least), -infinity), of_k);

    const std::array<Value, 4> keys = philox(seed, row);
    Var token = zeros(top.shape(), i32), rejected = full(top.shape(), -infinity, f32);
    for (auto _ : loop()) {
      const auto draws = [&] {
        const Value column = cast(rows.columns(), i32);
        const Value key = scaled() + where(heat > 0, gumbel(keys, column), 0);
        const Value best = where(v() >= floor && v() > rejected, key, -infinity);
        return Values{best, broadcast_to(column, best.shape())};
      };
      token = rows.reduce(draws, {-infinity, highest(i32)}, keep_greater)[1];
      const Value drawn = widen(rows.pick(x, token));
      const Value stands = top_p ? !exists || drawn == top ||
                                       mass([&](const Value& y) { return y > drawn; }) < budget
                                 : true;
      leave_if(all(stands));
      rejected = where(stands, rejected, drawn);
    }
    rows.store_each(tokens, token);
  });
  return tokens;
}

}  // namespace

void add_sample_kernels(std::vector<Kernel>& library) {
  library.push_back(
      define("sample", sample, {"logits", "seed", "temperature", "top_k", "top_p", "min_p"}));
}

}  // namespace kiln::kernels
