// Turns each wait for a product or a copy into a wait on a count of groups, which is all that the
// hardware has. Where paths differ, the smallest count is the safe one.
//
//   %a = kiln.mma async ...          %a = kiln.mma async ...
//   %b = kiln.mma async ...    =>    %b = kiln.mma async ...
//   kiln.wait %a                     kiln.wait_group mma 1

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// The age of a value that a wait for a newer one has completed.
constexpr int finished = 1 << 20;
/// Keeps the analysis finite; waiting for more than is needed is always right.
constexpr int oldest = 7;

/// For one queue: each pending value, with the fewest groups that any path has committed after it.
struct Ages : DenseMap<Value, int> {
  bool merge(const Ages& other) {
    bool changed = false;
    for (auto [value, age] : other) {
      auto [entry, is_new] = try_emplace(value, age);
      changed |= is_new || age < entry->second;
      entry->second = std::min(entry->second, age);
    }
    return changed;
  }

  /// Gives each of `to` the age of its counterpart in `from`.
  Ages renamed(ValueRange from, ValueRange to) const {
    Ages result = *this;
    for (auto [source, destination] : llvm::zip(from, to)) {
      result.erase(destination);
      if (contains(source)) result[destination] = at(source);
    }
    return result;
  }
};

class Counter {
 public:
  explicit Counter(Queue queue) : queue_(queue) {}

  void visit(Block& block, Ages& ages) {
    for (Operation& op : block) visit(&op, ages);
  }

  /// The waits that have work to do, with their counts.
  llvm::MapVector<Operation*, int> counts;

 private:
  void visit(Operation* op, Ages& ages) {
    if (auto branch = dyn_cast<RegionBranchOpInterface>(op)) {
      follow_paths(branch, ages, [&](Block& block, Ages& inside) { visit(block, inside); });
    } else if (auto role = dyn_cast<RoleOp>(op)) {
      Ages own;
      visit(*role.getBody(), own);
    } else if (isa<WaitOp, AfterOp>(op)) {
      const auto found = ages.find(op->getOperand(0));
      if (found == ages.end() || found->second == finished) return;
      const int count = found->second;
      int& known = counts.insert({op, count}).first->second;
      known = std::min(known, count);
      for (auto& [value, age] : ages)
        if (age >= count) age = finished;
    } else if (!op->hasTrait<OpTrait::IsTerminator>()) {
      refuse_pending_reads(op, ages);
      if (queue_of(op) != queue_) return;
      for (auto& [value, age] : ages)
        if (age < oldest) ++age;
      ages[op->getResult(0)] = 0;
    }
  }

  static void refuse_pending_reads(Operation* op, const Ages& ages) {
    for (OpOperand& operand : op->getOpOperands())
      if (ages.contains(operand.get()) && !(queue_of(op) && operand.getOperandNumber() == 2))
        fail(op,
             "this reads the result of an mma_async that may still be running\n"
             "  read wait(result) instead");
  }

  Queue queue_;
};

/// Whether anything else in the launch touches what a bulk copy writes.
bool bulk_writes_matter(LaunchOp launch) {
  return llvm::any_of(collect<CopyOp>(launch), [&](CopyOp copy) {
    return queue_of(copy) == Queue::bulk &&
           llvm::any_of(touches_on(Access(copy.getDestination()).global, launch),
                        [](const Touch& touch) { return !touch.writes || !touch.async_proxy; });
  });
}

}  // namespace

void count_waits(LaunchOp launch) {
  if (!holds<WaitOp, AfterOp, MmaOp>(*launch)) return;
  for (Queue queue : {Queue::mma, Queue::cp_async, Queue::bulk}) {
    Counter counter(queue);
    Ages ages;
    counter.visit(*launch.getBody(), ages);
    if (queue == Queue::bulk && !bulk_writes_matter(launch)) queue = Queue::bulk_read;
    for (auto [op, count] : counter.counts)
      if (!op->hasAttr("counted"))
        IrBuilder(op).emit<WaitGroupOp>(queue, count, op->hasAttr("per_thread"));
  }
  launch.walk([](AfterOp after) { after.erase(); });
  launch.walk([](WaitOp wait) { wait.setCounted(true); });
}

}  // namespace kiln::ir
