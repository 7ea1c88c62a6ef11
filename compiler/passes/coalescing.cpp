#include "compiler/passes/coalescing.h"

#include "compiler/analysis/uses.h"

namespace kiln::ir {

namespace {

constexpr int sector_bytes = 32;

int contiguous_axis(const Access& access) {
  if (access.global) return access.contiguous_axis();
  const std::optional<int> inner = fixed_inner_axis(access.alloc);
  return inner && *inner >= 0 ? access.axis_along(*inner) : -1;
}

}  // namespace

ThreadsAttr preferred_layout(MLIRContext* context, ArrayRef<int64_t> shape, int threads,
                             ArrayRef<Operation*> accesses) {
  if (shape.empty()) return blocked(context, shape, {}, 1, threads);
  int inner = -1;
  int64_t run = 16;
  for (Operation* op : accesses) {
    const Access access = *Access::of(op);
    const int axis = contiguous_axis(access);
    if (inner < 0) inner = axis;
    if (axis < 0 || axis != inner) continue;
    // Lanes must stay neighbours in memory, so the narrowest store decides. Loads can realign.
    int64_t bytes = access.global && !isa<LoadOp>(op) ? access.run_alignment(axis) : 16;
    if (isa<AtomicOp>(op) || (!access.is_regular_along(axis) && op == accesses.front())) bytes = 1;
    run = std::min(run, std::max<int64_t>(1, bytes / access.bytes));
  }
  SmallVector<int> order = llvm::to_vector(llvm::reverse(llvm::seq<int>(std::ssize(shape))));
  if (inner < 0) {
    const auto* last = llvm::find_if(order, [&](int axis) { return shape[axis] > 1; });
    inner = last == order.end() ? order.front() : *last;
    const bool in_global =
        llvm::any_of(accesses, [](Operation* op) { return Access::of(op)->global; });
    run = in_global ? 1 : 4;
  }
  llvm::erase(order, inner);
  order.insert(order.begin(), inner);
  while (run > 1 && (shape[inner] % run != 0 || run * threads > product(shape))) run /= 2;
  return blocked(context, shape, order, run, threads);
}

ThreadsAttr for_transposing(ThreadsAttr preferred, Operation* load) {
  const Access access = *Access::of(load);
  const int inner = contiguous_axis(access), threads = Team(load).threads();
  // Four rows of 8-byte elements would pass for good enough, and be stored a sector at a time.
  if (access.shape.size() != 2 || inner < 0 || access.bytes > 4) return preferred;
  const int64_t run = 16 / access.bytes;
  Point strip(access.shape);
  strip[inner] = 8 * run;
  if (access.shape[inner] % strip[inner] != 0 || product(strip) % (run * threads) != 0 ||
      Distribution(preferred.getDigits(), access.shape).run(inner, run) < run)
    return preferred;
  return blocked(load->getContext(), strip, {inner, 1 - inner}, run, threads);
}

bool is_good_enough(Operation* op, ThreadsAttr layout) {
  const Access access = *Access::of(op);
  const int axis = access.global ? access.contiguous_axis() : -1;
  if (axis < 0 || product(access.shape) <= 2 * Team(op).threads()) return true;
  const Distribution tile(layout.getDigits(), access.shape);
  if (isa<LoadOp>(op) && tile.has_replicas()) return true;
  // How much of a row one instruction of a warp covers; the cache joins a thread's second half.
  int64_t covered = tile.run(axis, sector_bytes / access.bytes);
  bool spans_lanes = false;
  for (const PlacedDigit& digit : tile.digits_on(axis)) {
    if (digit.step != covered || !digit.within_warp()) break;
    covered *= digit.extent;
    spans_lanes = true;
  }
  // L1 keeps the other half of a loaded sector for the next instruction. That is cheaper than an
  // exchange, for which an epilogue has no room; an operand is better served by `ldmatrix`.
  const bool takes_halves = isa<LoadOp>(op) && llvm::none_of(op->getUsers(), llvm::IsaPred<MmaOp>);
  return covered >= access.shape[axis] ||
         (spans_lanes && covered * access.bytes >= sector_bytes / (takes_halves ? 2 : 1));
}

}  // namespace kiln::ir
