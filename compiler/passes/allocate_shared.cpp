// Gives each shared tensor and each array of barriers its offset. Tensors whose lifetimes are apart
// share bytes:
//
//   kiln.alloc "first" [128, 64]     =>   kiln.alloc "first" [128, 64] {offset = 0}
//   ... its last use ...                  ...
//   kiln.alloc "second" [64, 64]          kiln.alloc "second" [64, 64] {offset = 0}

#include "compiler/analysis/storage.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/first_fit.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/shared_room.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// Reused bytes cost a barrier, which is not worth it while this little is in use.
constexpr int64_t overlay_threshold = int64_t{16} * 1024;

Operation* completion_of(Operation* start, Queue queue) {
  for (Operation* op = start; op; op = op->getNextNode())
    if (auto wait = dyn_cast<WaitGroupOp>(op))
      if (wait.getQueue() == queue && wait.getPending() == 0) return op;
  return nullptr;
}

/// Leaves the buffer alive throughout if the compiler does not see when its accesses end.
void shorten_life(Allocation& buffer, AllocOp alloc, const ProgramOrder& order) {
  int first = std::numeric_limits<int>::max(), last = 0;
  for (const Touch& touch : touches_on(alloc)) {
    Operation* end = touch.op;
    auto copy = dyn_cast<CopyOp>(end);
    if (isa<MmaOp, TmemMmaOp>(end)) end = completion_of(end, Queue::mma);
    if (copy && copy.getEngine() == Engine::cp_async && !copy.getBarriers())
      end = completion_of(alloc->getBlock()->findAncestorOpInBlock(*copy), Queue::cp_async);
    if (!end || isa<CopyOp>(end) || touch.per_thread || Team(end).role != buffer.owner) return;
    first = std::min(first, order.start_of(touch.op, alloc->getBlock()));
    last = std::max(last, order.end_of(end, alloc->getBlock()));
  }
  buffer.first = first;
  buffer.last = last;
}

SmallVector<Allocation> find_buffers(LaunchOp launch) {
  const ProgramOrder order(launch);
  SmallVector<Allocation> buffers;
  launch.walk([&](AllocOp alloc) {
    const Storage storage(alloc);
    const Team team(alloc);
    Allocation buffer{
        .op = alloc, .size = storage.bytes(), .alignment = storage.alignment(), .owner = team.role};
    buffer.size += (team.copies - 1) * round_up(buffer.size, buffer.alignment);
    // Copies of a role run out of step, so each must keep to its own bytes.
    if (team.copies == 1) shorten_life(buffer, alloc, order);
    buffers.push_back(buffer);
  });
  return buffers;
}

}  // namespace

SharedRoom measure_room(LaunchOp launch, void (*first)(LaunchOp),
                        function_ref<void(LaunchOp)> prepare) {
  const OwningOpRef<LaunchOp> trial = cast<LaunchOp>(OpBuilder(launch).clone(*launch));
  if (prepare) prepare(*trial);
  const ScopedDiagnosticHandler unexplained(launch.getContext(), [](Diagnostic&) {});
  const auto* pass = llvm::find_if(all_passes(), [&](NamedPass p) { return p.run == first; });
  for (; pass->run != allocate_shared; ++pass) pass->run(*trial);

  const auto room = [&](bool with_slices) {
    SmallVector<Allocation> buffers = find_buffers(*trial);
    for (Allocation& buffer : buffers)
      if (const auto thinnest = buffer.op->getAttrOfType<IntegerAttr>(slice_attribute))
        buffer.size = with_slices ? thinnest.getInt() * Team(buffer.op).copies : 0;
    return shared_room(target_of(launch), static_cast<int>(trial.get().getOccupancy())) -
           place_first_fit(buffers, true);
  };
  return {room(false), room(true)};
}

void allocate_shared(LaunchOp launch) {
  SmallVector<Allocation> buffers = find_buffers(launch);
  launch.walk([&](BarriersOp barriers) { buffers.push_back({barriers, 8 * barriers.getCount()}); });

  int64_t total = place_first_fit(buffers, false);
  if (total > overlay_threshold) total = place_first_fit(buffers, true);
  const Target& target = target_of(launch);
  if (total > target.shared_bytes)
    fail(buffers.front().op, "the block needs {} bytes of shared memory, and {} has {}{}", total,
         target.name, target.shared_bytes, describe(buffers, "bytes"));
  launch.setSharedBytes(total);
}

}  // namespace kiln::ir
