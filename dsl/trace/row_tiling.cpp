#include "dsl/trace/row_tiling.h"

#include <algorithm>
#include <bit>

#include "dsl/batch_invariance.h"
#include "dsl/core/host.h"
#include "dsl/tiling.h"

namespace kiln::detail {

namespace {

constexpr int few_warps = 4;
constexpr int64_t most_rows_a_thread = 4;  // Each has its own statistics and addresses.
constexpr int64_t longest_packed = 32;
constexpr int64_t shortest_shifted = 1000;  // A shifted row takes a block of its own.

bool has_strides(const Tensor& x) {
  return llvm::all_of(llvm::seq(x.rank()), [&](int axis) { return x.has_stride(axis); });
}

bool is_aligned(const Tensor& x) {
  // Where a row starts depends on its place in the batch, so only its length may count.
  if (batch_invariant()) return choose(x.dim(-1) % run_of(x) == 0);
  if (!has_strides(x)) return false;
  Value aligned = x.misalignment() == 0;
  for (int i = 0; i + 1 < x.rank(); ++i) aligned = aligned && x.stride(i) % run_of(x) == 0;
  return choose(aligned);
}

bool needs_shift(const Tensor& x, const RowsOptions& options) {
  // Column sums need all of a block's rows to have one shift, so shifts must repeat.
  return !batch_invariant() && has_strides(x) && choose(x.dim(-1) >= shortest_shifted) &&
         !is_aligned(x) && (options.column_sums.empty() || is_evenly_spaced(x));
}

int64_t elements_per_thread(const Tensor& x, const RowsOptions& options) {
  if (options.elements_per_thread > 0) return options.elements_per_thread;
  return size_of(x.dtype()) == 8 ? 16 : 32;
}

RowTiling packed_tiling(const Tensor& x, int64_t per_thread) {
  const int64_t columns = choose_extent(x.dim(-1), longest_packed);
  const int64_t each =
      std::bit_floor<uint64_t>(std::clamp<int64_t>(per_thread / columns, 1, most_rows_a_thread));
  return {.rows = 32 * few_warps * each, .columns = columns, .warps = few_warps, .packed = true};
}

/// Memory is a few percent faster when each block moves little, which aligned rows can afford.
std::optional<RowTiling> light_tiling(const Tensor& x, const RowsOptions& options) {
  const int width = size_of(x.dtype());
  const bool sums = !options.column_sums.empty();
  const int64_t per_warp = 512, longest = sums ? per_warp : int64_t{2048} * width;
  const Value length = x.dim(-1);
  if (options.elements_per_thread > 0 || width > (sums ? 2 : 4) ||
      options.passes == Passes::one_reduction ||
      !choose(length > longest_packed && length <= longest) || !is_aligned(x))
    return std::nullopt;
  const int warps = sums ? few_warps : 2;
  if (choose(length > warps * per_warp)) {
    const int more = choose_extent(cdiv(length, per_warp), 16);
    return RowTiling{.columns = more * per_warp, .warps = more};
  }
  const int64_t columns = choose_extent(length, warps * per_warp);
  // Otherwise a thread's share would not be whole 16-byte runs.
  if (!std::has_single_bit<uint64_t>(columns)) return std::nullopt;
  return RowTiling{.rows = warps * per_warp / columns, .columns = columns, .warps = warps};
}

/// The most elements that a block streams. Few rows need more blocks to fill the device.
int64_t longest_share(const Tensor& x, int axis) {
  if (batch_invariant()) return 32768;
  const Tensor rows = as_rows(x, axis);
  const Value count = rows.dim(0) * rows.dim(1);
  return choose(count >= 2048) ? 65536 : choose(count >= 64) ? 32768 : 4096;
}

}  // namespace

Tensor as_rows(const Tensor& tensor, int axis) {
  if (axis == tensor.rank() - 1) return tensor.merge_axes(0, axis).expand_dims(0);
  return tensor.flatten(axis + 1, -1).merge_axes(0, axis).transpose();
}

const Tensor* sums_by_run(const RowsOptions& options) {
  const auto found =
      llvm::find_if(options.column_sums, [](const Tensor& t) { return t.rank() == 2; });
  return found == options.column_sums.end() ? nullptr : &*found;
}

bool is_evenly_spaced(const Tensor& x) {
  Value even = true;
  for (int i = 0; i + 2 < x.rank(); ++i)
    even = even && (x.dim(i) == 1 || x.stride(i) == x.stride(i + 1) * x.dim(i + 1));
  return choose(even);
}

bool is_dense(const Tensor& tensor) {
  return tensor.rank() > 1 && tensor.is_contiguous(-1) && tensor.flatten().is_contiguous(0);
}

bool shifts_like(const Tensor& other, const Tensor& x) {
  if (run_of(other) != run_of(x) || !other.is_contiguous(-1) || !has_strides(other)) return false;
  Value alike = other.misalignment() == x.misalignment();
  for (int i = 0; i + 1 < x.rank(); ++i)
    alike = alike && (other.stride(i) - x.stride(i)) % run_of(x) == 0;
  return choose(alike);
}

namespace {

// Every thread gets about the same number of elements. As rows lengthen, a block takes fewer of
// them, then more warps, then a cluster shares one, and at last they are streamed.
RowTiling cut_rows(const Tensor& x, int axis, const RowsOptions& options) {
  const int width = size_of(x.dtype());
  const int64_t per_thread = elements_per_thread(x, options);
  const int64_t per_warp = 32 * per_thread;
  const bool invariant = batch_invariant();
  const auto at_most_the_rows = [&](int64_t limit) {
    return std::bit_ceil<uint64_t>(invariant ? limit
                                             : choose_extent(as_rows(x, axis).dim(1), limit));
  };

  const bool contiguous_last = axis == x.rank() - 1 && x.is_contiguous(axis);
  if (contiguous_last && !invariant && !sums_by_run(options) &&
      choose(x.dim(axis) <= longest_packed) && choose(x.dim(axis) % run_of(x) != 0) && is_dense(x))
    return packed_tiling(x, per_thread);
  if (contiguous_last)
    if (const std::optional<RowTiling> light = light_tiling(x, options)) return *light;

  RowTiling tiling{.shifted = contiguous_last && needs_shift(x, options)};
  // Where a row's elements lie apart, neighbouring rows fill the memory's sectors.
  if (!x.is_contiguous(axis))
    tiling.rows = at_most_the_rows(std::min<int64_t>(64 / width, per_warp));
  const int64_t warp_columns = std::max<int64_t>(per_warp / tiling.rows, 1);
  const Value length = x.dim(axis) + (tiling.shifted ? run_of(x) - 1 : 0);

  if (choose(length <= few_warps * warp_columns)) {
    tiling.columns = choose_extent(length, few_warps * warp_columns);
    const int64_t fit = std::bit_floor<uint64_t>(
        std::min(few_warps * per_warp / tiling.columns, few_warps * 32 * most_rows_a_thread));
    if (!tiling.shifted) tiling.rows = axis == x.rank() - 1 ? fit : at_most_the_rows(fit);
    tiling.warps = std::bit_ceil<unsigned>(std::max(cdiv(tiling.rows * tiling.columns, per_warp),
                                                    cdiv(tiling.rows, 32 * most_rows_a_thread)));
    return tiling;
  }

  int64_t shared_per_warp = 1;
  for (const Tensor& sums : options.column_sums)
    shared_per_warp += per_warp * size_of(column_sum_type(sums));
  // With 16 warps a thread can still have 128 registers, but strided rows with sums need more.
  const int warp_limit = contiguous_last || options.column_sums.empty() ? 16 : 8;
  const int most_warps = std::clamp<int64_t>(
      std::min(16 * 1024 / per_warp, target().shared_bytes * 9 / 10 / shared_per_warp), 1,
      warp_limit);
  const auto holds = [&](int cluster, int warps) {
    tiling.cluster = cluster;
    tiling.warps = warps;
    tiling.columns = warps * warp_columns;
    return warps <= most_warps && choose(length <= cluster * tiling.columns);
  };
  // Many small blocks on an SM overlap each other's waits, so a cluster grows before its blocks do.
  const int widest = target().max_cluster;
  const bool holding_pays = options.passes != Passes::one_reduction;
  for (int warps = few_warps + 1; warps <= 2 * few_warps && holding_pays; ++warps)
    if (holds(1, warps)) return tiling;
  // With column sums a cluster meets for each of many rows, which two blocks do far sooner than
  // four.
  for (int warps = few_warps + 1;
       warps <= 2 * few_warps && widest > 1 && !options.column_sums.empty(); ++warps)
    if (holds(2, warps)) return tiling;
  for (int cluster = 3; cluster <= widest && holding_pays; ++cluster)
    if (holds(cluster, few_warps)) return tiling;
  const bool reads_again = options.passes == Passes::several;
  for (int warps = few_warps + 1;
       warps <= (reads_again ? most_warps : 2 * few_warps) && holding_pays; ++warps)
    if (holds(widest, warps)) return tiling;

  // With few rows in flight, a second pass finds more of them in L2. A scan's blocks meet in each
  // round, so it wants fewer rounds than a reduction does.
  const int warps = options.passes == Passes::one_reduction      ? few_warps
                    : reads_again && options.column_sums.empty() ? most_warps
                                                                 : 2 * few_warps;
  tiling.held = false;
  tiling.warps = warps;
  tiling.columns = warps * warp_columns;
  tiling.cluster = 1;
  // Short-lived blocks fill the last wave.
  const int64_t share = holding_pays || widest == 1 ? 32768 : longest_share(x, axis);
  while (tiling.cluster < widest && choose(length > tiling.cluster * share / tiling.rows))
    tiling.cluster *= 2;
  return tiling;
}

std::optional<RowTiling> tiling_ahead(const Tensor& x, int axis, RowsOptions options) {
  const size_t sums = options.column_sums.size();
  // Copies are slow at an unaligned row's ends.
  const auto is_copied = [&](const Tensor& tensor) {
    return tensor.rank() == x.rank() && size_of(tensor.dtype()) <= 4 && tensor.is_contiguous(-1) &&
           suits_async_copies(as_rows(tensor, axis)[0]);
  };
  // A body that asks for its own share of elements has no registers to spare.
  if (sums == 0 || sums > 2 || options.elements_per_thread > 0 || axis != x.rank() - 1 ||
      batch_invariant() || options.inputs.empty() || !llvm::all_of(options.inputs, is_copied))
    return std::nullopt;
  // A lone sum keeps up with the memory as it is, unless its row takes a cluster. And alone on its
  // SM, a block of a wide cluster gains only where its work was the limit.
  const bool is_narrow = size_of(x.dtype()) <= 2;
  const Value length = x.dim(axis);
  if (!choose(length > (sums == 1 ? 8192 : 512) &&
              length <= (is_narrow && sums == 1 ? 32768 : 131072)))
    return std::nullopt;
  // Narrow rows leave little time for each instruction, so they need more warps on an SM.
  if (is_narrow && choose(length <= 65536)) options.elements_per_thread = 16;
  RowTiling tiling = cut_rows(x, axis, options);
  int64_t bytes = 0;
  for (const Tensor& input : options.inputs)
    bytes += tiling.rows * tiling.columns * size_of(input.dtype());
  for (const Tensor& vector : options.per_column) bytes += tiling.columns * size_of(vector.dtype());
  // More elements than this would not fit in a block's registers, with their sums.
  tiling.ahead = tiling.held && !tiling.shifted && tiling.rows * tiling.columns <= 8192 &&
                 bytes <= target().shared_bytes * 3 / 4;
  return tiling.ahead ? std::optional(tiling) : std::nullopt;
}

}  // namespace

RowTiling choose_row_tiling(const Tensor& x, int axis, const RowsOptions& options) {
  const std::optional<RowTiling> ahead = tiling_ahead(x, axis, options);
  return ahead ? *ahead : cut_rows(x, axis, options);
}

}  // namespace kiln::detail
