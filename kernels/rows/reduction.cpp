#include "kernels/reduction.h"

#include <bit>

#include "dsl/batch_invariance.h"
#include "dsl/launch_early.h"

namespace kiln::kernels {
namespace {

constexpr int64_t enough_blocks = 512;

/// The lifted elements, with the identity in place of whatever is not `inside`.
Values terms_of(const Reduction& reduction, const Values& elements, const Value& index,
                const Value& inside) {
  Values terms;
  for (const Value& term : reduction.lift(elements, broadcast_to(index, elements[0].shape())))
    terms.push_back(where(inside, term, reduction.identity[terms.size()]));
  return terms;
}

void reduce_rows(const std::vector<Tensor>& inputs, int axis, const Reduction& reduction,
                 const Tensor& y) {
  const auto body = [&](Rows& rows) {
    const auto terms = [&] {
      Values elements;
      for (const Tensor& input : inputs)
        elements.push_back(rows.load(input, reduction.padding.value_or(0)));
      const Values lifted =
          terms_of(reduction, elements, rows.columns(), reduction.padding ? true : rows.inside());
      return reduction.reduce_rows ? reduction.reduce_rows(lifted) : lifted;
    };
    rows.store_each(y, reduction.finish(rows.reduce(terms, reduction.identity, reduction.combine)));
  };
  for_rows(inputs[0], axis, body, {.passes = Passes::one_reduction});
}

/// Reduces [outer, length, inner] tensors to [outer, parts, inner], with enough parts to fill the
/// device.
std::vector<Tensor> reduce_to_parts(const std::vector<Tensor>& inputs, const Reduction& reduction) {
  const Value outer = inputs[0].dim(0), length = inputs[0].dim(1), inner = inputs[0].dim(2);
  const int64_t width = std::bit_ceil<uint64_t>(choose_extent(inner, 256));
  // Wide elements get smaller tiles, so that four blocks still fit on an SM.
  const Shape tile = {(size_of(inputs[0].dtype()) == 8 ? 1024 : 8192) / width, width};
  const Value across = cdiv(inner, width), steps = cdiv(length, tile[0]);
  const Value count = minimum(cdiv(2 * enough_blocks, maximum(outer * across, 2)), steps);
  std::vector<Tensor> parts;
  for (const Value& identity : reduction.identity)
    parts.push_back(workspace({outer, count, inner}, identity.dtype()));

  launch_early({.grid = {across, count, outer}, .warps = 8, .occupancy = 4}, [&] {
    std::vector<Var> totals;
    for (const Value& identity : reduction.identity)
      totals.emplace_back(full(tile, identity, identity.dtype()));
    const auto read = [&] { return Values(totals.begin(), totals.end()); };
    for (Value step : range(block(1), steps, count)) {
      Values elements;
      for (const Tensor& input : inputs)
        elements.push_back(load(input.tile(tile, {block(2), step, block(0)})));
      const Value index = step * tile[0] + iota(tile, 0);
      const Values merged =
          reduction.combine(read(), terms_of(reduction, elements, index, index < length));
      for (size_t i = 0; i < totals.size(); ++i) totals[i] = merged[i];
    }
    const Values results = reduce(read(), 0, reduction.identity, reduction.combine);
    for (size_t i = 0; i < parts.size(); ++i)
      store(parts[i].tile({width}, {block(2), block(1), block(0)}), results[i]);
  });
  return parts;
}

/// Whether a block or cluster for each few results would leave most of the device idle.
bool has_few_long_rows(const Tensor& x, int axis, const Value& results) {
  if (x.rank() == 0 || batch_invariant()) return false;
  if (x.is_contiguous(axis)) return choose(x.dim(axis) >= 65536 && results < enough_blocks / 8);
  return choose(x.dim(axis) >= 512 && results < enough_blocks * 256);
}

}  // namespace

Values add_each(const Values& a, const Values& b) {
  Values sums;
  for (size_t i = 0; i < a.size(); ++i) sums.push_back(a[i] + b[i]);
  return sums;
}

void reduce_axis(std::vector<Tensor> inputs, int axis, Reduction reduction, const Tensor& y) {
  if (!has_few_long_rows(inputs[0], axis, y.numel()))
    return reduce_rows(inputs, axis, reduction, y);
  const bool last = axis == inputs[0].rank() - 1, contiguous = inputs[0].is_contiguous(axis);
  for (Tensor& input : inputs) {
    if (!last) {
      input = input.flatten(axis + 1, -1).merge_axes(0, axis);
    } else {
      const Tensor rows = input.merge_axes(0, axis);
      input = contiguous ? rows.expand_dims(2) : rows.transpose().expand_dims(0);
    }
  }
  const std::vector<Tensor> parts = reduce_to_parts(inputs, reduction);
  reduction.lift = [](const Values& totals, const Value&) { return totals; };
  reduction.padding.reset();
  reduce_rows(parts, 1, reduction, y);
}

void sum_axis(const Tensor& x, int axis, const Tensor& y) {
  const auto same = [](const Values& v, const Value&) { return v; };
  reduce_axis({x}, axis,
              {.lift = same, .identity = {cast(0, x.dtype())}, .combine = add_each, .padding = 0},
              y);
}

}  // namespace kiln::kernels
