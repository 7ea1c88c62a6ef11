#include <fmt/ranges.h>

#include "kiln/compiler/ir/storage.h"
#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Reused bytes cost a barrier, which is not worth it while this little is in use.
constexpr int64_t overlay_threshold = int64_t{16} * 1024;

struct Buffer {
  Operation* op = nullptr;
  int64_t bytes = 0, alignment = 8;
  int first = 0, last = std::numeric_limits<int>::max();  // Its lifetime, in program order.
  RoleOp owner;
  int64_t offset = 0;

  bool may_overlay(const Buffer& other) const {
    return (last < other.first || other.last < first) &&
           (!owner || !other.owner || owner == other.owner);
  }
};

class Lifetimes {
 public:
  explicit Lifetimes(LaunchOp launch) : launch_(launch) {
    int next = 0;
    launch.walk<WalkOrder::PreOrder>([&](Operation* op) { starts_[op] = next++; });
  }

  /// Leaves the buffer alive throughout if the compiler does not see when its accesses end.
  void shorten(Buffer& buffer, AllocOp alloc) const {
    int first = std::numeric_limits<int>::max(), last = 0;
    for (const Touch& touch : touches_on(alloc, launch_)) {
      Operation* end = touch.op;
      auto copy = dyn_cast<CopyOp>(end);
      if (isa<MmaOp, CellsMmaOp>(end)) end = completion_of(end, Queue::mma);
      if (copy && copy.getEngine() == Engine::cp_async && !copy.getBarriers())
        end = completion_of(alloc->getBlock()->findAncestorOpInBlock(*copy), Queue::cp_async);
      if (!end || isa<CopyOp>(end) || touch.per_thread || Team(end).role != buffer.owner) return;
      Operation* start = alloc->getBlock()->findAncestorOpInBlock(*touch.op);
      first = std::min(first, starts_.at(start));
      alloc->getBlock()->findAncestorOpInBlock(*end)->walk(
          [&](Operation* inner) { last = std::max(last, starts_.at(inner)); });
    }
    buffer.first = first;
    buffer.last = last;
  }

 private:
  static Operation* completion_of(Operation* start, Queue queue) {
    for (Operation* op = start; op; op = op->getNextNode())
      if (auto wait = dyn_cast<WaitGroupOp>(op))
        if (wait.getQueue() == queue && wait.getPending() == 0) return op;
    return nullptr;
  }

  LaunchOp launch_;
  DenseMap<Operation*, int> starts_;
};

int64_t place(MutableArrayRef<Buffer> buffers, bool overlay) {
  int64_t total = 0;
  for (auto [index, buffer] : llvm::enumerate(buffers)) {
    buffer.offset = 0;
    for (bool moved = true; moved;) {
      moved = false;
      for (const Buffer& other : buffers.take_front(index)) {
        if ((overlay && buffer.may_overlay(other)) || other.offset + other.bytes <= buffer.offset ||
            buffer.offset + buffer.bytes <= other.offset)
          continue;
        buffer.offset = round_up(other.offset + other.bytes, buffer.alignment);
        moved = true;
      }
    }
    total = std::max(total, buffer.offset + buffer.bytes);
  }
  return total;
}

}  // namespace

void allocate_shared(LaunchOp launch) {
  const Lifetimes lifetimes(launch);
  SmallVector<Buffer> buffers;
  launch.walk([&](AllocOp alloc) {
    const Storage storage(alloc);
    const Team team(alloc);
    Buffer buffer{alloc, storage.bytes(), storage.alignment()};
    buffer.bytes += (team.copies - 1) * round_up(buffer.bytes, buffer.alignment);
    buffer.owner = team.role;
    // Copies of a role run out of step, so each must keep to its own bytes.
    if (team.copies == 1) lifetimes.shorten(buffer, alloc);
    buffers.push_back(buffer);
  });
  launch.walk([&](BarriersOp barriers) { buffers.push_back({barriers, 8 * barriers.getCount()}); });
  llvm::stable_sort(buffers, [](const Buffer& a, const Buffer& b) {
    return std::pair(a.alignment, a.bytes) > std::pair(b.alignment, b.bytes);
  });

  int64_t total = place(buffers, false);
  if (total > overlay_threshold) total = place(buffers, true);
  const Target& target = target_of(launch);
  if (total > target.shared_bytes) {
    std::string parts;
    for (const Buffer& buffer : ArrayRef(buffers).take_front(6))
      parts += fmt::format("\n  {} bytes for '{}' ({})", buffer.bytes,
                           buffer.op->getAttrOfType<StringAttr>("name").str(),
                           describe(buffer.op->getLoc()));
    fail(buffers.front().op, "the block needs {} bytes of shared memory, and {} has {}{}", total,
         target.name, target.shared_bytes, parts);
  }
  Builder builder(launch);
  for (const Buffer& buffer : buffers)
    buffer.op->setAttr("offset", builder.getI32IntegerAttr(static_cast<int>(buffer.offset)));
  launch.setSharedBytes(total);
}

}  // namespace kiln::ir
