#include "compiler/analysis/tma.h"

#include "compiler/analysis/linear.h"

namespace kiln::ir {

namespace {

/// Whether the sweeps fit in the fields of an im2col map, which share 16 bits.
bool fits_im2col(const Access& access) {
  const SmallVector<Sweep> sweeps = access.sweeps();
  if (sweeps.empty() || std::ssize(sweeps) + 2 != access.root_rank() || access.mask ||
      access.contiguous_axis() != 1 || access.shape[0] < 2 || access.shape[0] > 256)
    return false;
  const int half = 1 << (16 / sweeps.size() - 1);
  return llvm::all_of(sweeps, [&](const Sweep& sweep) {
    return std::min(sweep.lower, sweep.upper) >= -half &&
           std::max(sweep.lower, sweep.upper) < half && sweep.step <= 8 && sweep.span <= 2 * half;
  });
}

/// What no test at run time would change; null if there is nothing.
const char* fixed_obstacle(const Access& access) {
  WindowOp window = access.window;
  GlobalOp tensor = access.global;
  if (!target_of(window).tma) return "the target has no TMA";
  const bool im2col = fits_im2col(access);
  if (!im2col && (!access.indices.empty() || access.mask)) return "the access is indexed or masked";
  const int inner = access.contiguous_axis();
  if (inner < 0) return "no axis of the tile has stride 1";
  if (access.root_rank() > 5) return "the tensor has more than 5 axes";
  for (auto [axis, extent] : llvm::zip(access.axes, access.shape))
    if (axis < 0 && extent > 1 && !im2col) return "the tile repeats elements";
  if (llvm::count_if(access.shape, [](int64_t extent) { return extent > 1; }) > 2)
    return "the tile has more than 2 axes";
  if (!llvm::all_of(tensor->getOperands(), is_host_value))
    return "the tensor's place or size is known only on the device";
  if (known_multiple(tensor.getAddress()) % 16 != 0 || access.shape[inner] * access.bytes % 16 != 0)
    return "the tile's rows do not start and end on 16-byte boundaries";
  for (auto [axis, stride] : llvm::enumerate(tensor.getStrides())) {
    if (!tensor.getExtents()[axis].getType().isInteger(32) &&
        !window->getParentOfType<ProgramOp>()->hasAttr(short_axes_attribute))
      return "an extent may not fit in 32 bits";
    if (std::cmp_not_equal(axis, access.axes[inner]) &&
        (known_multiple(stride) * access.bytes % 16 != 0 || constant_of(stride).value_or(1) < 0))
      return "a stride is negative, or no multiple of 16 bytes";
  }
  return nullptr;
}

bool is_never_multiple(Value origin, int64_t run) {
  const Linear form = Linearizer().of(origin);
  return form.constant % run != 0 && llvm::all_of(form.terms, [&](const auto& term) {
           return term.second % run * known_multiple(term.first) % run == 0;
         });
}

/// Whether the tile's place counts from its slice's start. Then it crosses that edge only if the
/// start or the count is negative, which is rare enough for a store to be slow in.
bool counts_from_start(Value origin, Value begin) {
  auto clamped = begin.getDefiningOp<arith::MaxSIOp>();
  if (!clamped) return false;
  const Linear start = Linearizer().of(clamped.getLhs()),
               distance = Linearizer().of(origin) - start;
  return distance.constant >= 0 && llvm::none_of(start.terms, [&](const auto& term) {
           return distance.terms.contains(term.first);
         });
}

}  // namespace

TmaFit::TmaFit(const Access& access, bool stores) {
  if (const char* obstacle = fixed_obstacle(access)) {
    why_not = obstacle;
    return;
  }
  WindowOp window = access.window;
  const bool can_test = !stores && access.indices.empty();
  const int inner = access.contiguous_axis(), run = 16 / access.bytes;
  for (auto [axis, end] : llvm::enumerate(window.getEnd())) {
    const Value origin = access.origin[axis], begin = window.getBegin()[axis];
    const int along = access.axis_along(axis);
    const bool is_rows = along != inner && access.extent_along(axis) > 1;
    const bool ends_early = end != GlobalOp(access.global).getExtents()[axis];
    // A map with two more axes can cut a tile's rows off at any end, but not at a beginning too.
    const bool cuts_rows = is_rows && access.root_rank() <= 3 && access.indices.empty();
    if (ends_early && !cuts_rows) ends_to_test.push_back(axis);
    const bool begins_well = constant_of(begin) == 0
                                 ? stores || !ends_early || !cuts_rows ||
                                       is_never_negative(origin) ||
                                       is_multiple_of(origin, access.shape[along])
                                 : stores && is_rows && counts_from_start(origin, begin);
    if (!begins_well) begins_to_test.push_back(axis);
  }
  if (!can_test && !certain()) why_not = "its edges are not those of the whole tensor";

  const Value first = access.origin[access.axes[inner]];
  tests_alignment = known_multiple(first) % run != 0;
  if (tests_alignment && (!can_test || is_never_multiple(first, run)))
    why_not = "the tile's rows do not start and end on 16-byte boundaries";
  // It stores whole 16 bytes.
  if (possible() && stores && access.edge_multiple(inner) % run != 0)
    why_not = "it would write past the end of a row that is no multiple of 16 bytes";
}

// A swizzle's pattern covers 8 rows of up to 128 bytes. A single row may be one box, however long.
bool cuts_evenly(const Access& global, int blocks) {
  const int inner = global.contiguous_axis();
  if (inner < 0) return false;
  const int64_t width = global.shape[inner], rows = product(global.shape) / width;
  return rows % (int64_t{8} * blocks) == 0 ||
         (rows % 8 == 0 && width * global.bytes % (int64_t{128} * blocks) == 0);
}

bool suits_cp_async(const Access& global) {
  const int inner = global.contiguous_axis(), run = 16 / global.bytes;
  if (inner < 0 || global.shape[inner] % run != 0 || !global.is_regular_along(inner) ||
      global.run_alignment(inner) != 16)
    return false;
  const int axis = global.axes[inner];
  return global.edge_multiple(inner) % run == 0 ||
         (!global.index_on(axis) && is_multiple_of(global.origin[axis], run) &&
          is_multiple_of(WindowOp(global.window).getBegin()[axis], run));
}

SmallVector<int> tma_order(const Access& access) {
  SmallVector<int> order{access.axes[access.contiguous_axis()]};
  for (int axis = access.root_rank() - 1; axis >= 0; --axis)
    if (axis != order.front()) order.push_back(axis);
  if (fits_im2col(access))
    for (auto [place, sweep] : llvm::enumerate(access.sweeps()))
      std::swap(order[place + 1], *llvm::find(order, sweep.root_axis));
  return order;
}

}  // namespace kiln::ir
