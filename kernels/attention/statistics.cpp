// What the backward pass needs to know of each query. As a rule it follows from `lse` and `out`.
// But an f32 `lse` near 1e10 is off by hundreds, which would make every weight 0 or infinite. So if
// any is large, a second launch goes through the keys again, and finds each row's greatest logit
// and its statistics relative to that. Otherwise that launch ends at once.

#include <numbers>

#include "dsl/launch_early.h"
#include "kernels/attention/gradients.h"
#include "kernels/common.h"

namespace kiln::kernels::detail {
namespace {

/// Up to this level, rounding changes a weight by about 1 part in 10,000.
constexpr double coarse_level = 1024;

/// One statistic of a tile's rows, as a column. `tile` is the batch entry, the head and its number.
Tensor statistic(const Backward& pass, const Values& tile, int which) {
  return pass.statistics.tile({1, pass.rows}, {tile[0], tile[1], tile[2], which, 0}).transpose();
}

void store_statistics(const Backward& pass, const Values& tile, const Values& columns) {
  for (int which = 0; const Value& column : columns) store(statistic(pass, tile, which++), column);
}

/// Of each row: its greatest logit, and relative to that, the sum of its weights and that of their
/// gradients times them.
struct RowSums {
  Value top, total, weight_grads;
};

RowSums sum_over_keys(const Backward& pass, const QueryTile& rows) {
  const Problem& p = pass.p;
  const int64_t m = rows.count, n = 16;
  const double scale = log2_scale(p.options);
  Var top = full({m, 1}, std::numeric_limits<float>::lowest(), f32);
  Var total = zeros({m, 1}, f32), weight_grads = zeros({m, 1}, f32);
  const Walk walk = rows.walk(pass.by_queries, n);
  for (Value i : range(walk.steps.begin, walk.steps.end)) {
    const Value j = walk.tile(i);
    const auto times = [&](const Tensor& own, const Tensor& others, int64_t width) {
      const Sequence& at = rows.scoring.sequence;
      const Tensor keys = p.keys_of(others, at, p.key_head(rows.scoring.head), j * n, {n, width});
      // Without tensor cores, a whole row at once would take more registers than there are.
      const int64_t step = pass.type == f32 ? 16 : width;
      Var acc = zeros({m, n}, f32);
      for (const Value& k : range(cdiv(width, step)))
        acc = mma(rows.of(own, width).tile({m, step}, {0, k}),
                  keys.tile({n, step}, {0, k}).transpose(), acc);
      return Value(acc);
    };
    const Value query = rows.first + iota({m, n}, 0), key = j * n + iota({m, n}, 1);
    const Value all = rows.scoring.logits(times(p.q, p.k, p.key_size), query, key);
    const Value logits = rows.scoring.masked(walk.masked(all, i, query), query, key);
    const Value higher = maximum(top, max(logits, 1, keep_dims));
    const Value factor = exp2((top - higher) * scale);
    const Value weights = exp2(subtract(logits, higher, {}) * scale);
    top = higher;
    total = total * factor + sum(weights, 1, keep_dims);
    weight_grads =
        weight_grads * factor + sum(weights * times(pass.grad, p.v, p.value_size), 1, keep_dims);
  }
  return {top, total, weight_grads};
}

void refine_statistics(const Backward& pass) {
  const Problem& p = pass.p;
  const Value heads = p.q.dim(1), count = p.q.dim(0) * heads * pass.tiles;
  launch_early(
      {.grid = minimum(resident_blocks(), count), .warps = 8, .occupancy = 1, .stages = 1}, [&] {
        for (Value i : range(block(), where(pass.is_refined(), count, 0), block_count())) {
          const Values tile{i / pass.tiles / heads, i / pass.tiles % heads, i % pass.tiles};
          const QueryTile rows(p, tile[0], tile[1], tile[2], pass.rows);
          const auto [top, total, weight_grads] = sum_over_keys(pass, rows);
          const Value given_level = load(statistic(pass, tile, 0));
          // An `lse` that is greater by more than its rounding counts more than these keys: a sink,
          // or keys of another call.
          const Value relative = given_level - top * log2_scale(p.options);
          const Value is_whole = relative - log2(total) <= abs(given_level) * 0x1p-18;
          const Value is_empty = given_level == infinity || total == 0;
          const Value level = where(is_empty, infinity, where(is_whole, log2(total), relative));
          const Value mean =
              where(is_whole && !is_empty, weight_grads / total, load(statistic(pass, tile, 1)));
          store_statistics(pass, tile, {level, mean, top});
        }
      });
}

/// For each row, its log-sum-exp in base 2, and the weighted mean of its weights' gradients. The
/// former is infinite where there is no row or it saw nothing, which makes all weights zero.
std::pair<Value, Value> row_statistics(const Backward& pass, const QueryTile& rows,
                                       const Tensor& out, const Tensor& lse) {
  const int64_t e = pass.p.value_size;
  const Value level = load(rows.of(lse.expand_dims(-1), 1), {.padding = -infinity});
  const Value terms = widen(load(rows.of(out, e))) * widen(load(rows.of(pass.grad, e)));
  return {where(level == -infinity, infinity, level * std::numbers::log2e),
          sum(terms, 1, keep_dims)};
}

}  // namespace

void prepare_statistics(const Backward& pass, const Tensor& out, const Tensor& lse) {
  const Problem& p = pass.p;
  launch_early({.grid = {pass.tiles, p.q.dim(1), p.q.dim(0)}, .warps = 8}, [&] {
    const QueryTile rows(p, block(2), block(1), block(), pass.rows);
    const auto [level, mean] = row_statistics(pass, rows, out, lse);
    store_statistics(pass, {block(2), block(1), block()}, {level, mean, 0});
    atomic_or(pass.refined.broadcast_to({pass.rows, 1}), 1,
              {.mask = abs(level) > coarse_level && level != infinity, .order = Order::relaxed});
    if (pass.adds) store(pass.own_dq(), 0);
  });
  refine_statistics(pass);
}

}  // namespace kiln::kernels::detail
