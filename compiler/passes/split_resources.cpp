// Finds the global tensors that stay constant while a launch runs, whose loads may move and be
// cached. Parts of one tensor that are provably apart first become separate resources:
//
//   kiln.load  ... of global {resource = 0}      // x[:, :n]     =>  {resource = 97, constant}
//   kiln.store ... of global {resource = 0}      // x[:, n:]     =>  {resource = 0}

#include "compiler/analysis/aliasing.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Accesses are compared in pairs, so a tensor that has more stays whole.
constexpr size_t most_accesses = 64;

using Resources = llvm::MapVector<uint32_t, SmallVector<Touch>>;

Resources touches_by_resource(LaunchOp launch) {
  Resources resources;
  launch.walk<WalkOrder::PreOrder>([&](Operation* op) {
    for (const Touch& touch : touches_of(op))
      if (auto tensor = touch.root.getDefiningOp<GlobalOp>())
        resources[tensor.getResource()].push_back(touch);
  });
  return resources;
}

bool is_ordered_load(const Touch& touch) {
  auto atomic = dyn_cast<AtomicOp>(touch.op);
  return atomic && atomic.getUpdate() == Update::load;
}

bool is_written(ArrayRef<Touch> touches) {
  return llvm::any_of(touches,
                      [](const Touch& touch) { return touch.writes && !is_ordered_load(touch); });
}

void split(LaunchOp launch, ArrayRef<Touch> touches, uint32_t& next_resource) {
  if (!llvm::all_of(touches, [](const Touch& touch) { return Access::of(touch.op); })) return;
  const llvm::IntEqClasses parts = part_by_range(
      launch,
      llvm::map_to_vector<1>(touches, [](const Touch& touch) { return *Access::of(touch.op); }));
  for (auto [i, touch] : llvm::enumerate(touches)) {
    if (parts.getNumClasses() > 1) touch.root.getDefiningOp<GlobalOp>().setPart(true);
    if (parts[i] == 0) continue;
    OpBuilder builder(touch.op);
    IRMapping own;
    cast<GlobalOp>(builder.clone(*touch.root.getDefiningOp(), own))
        .setResource(next_resource + parts[i] - 1);
    touch.op->replaceUsesOfWith(touch.window,
                                builder.clone(*touch.window.getDefiningOp(), own)->getResult(0));
  }
  next_resource += parts.getNumClasses() - 1;
}

}  // namespace

void split_resources(LaunchOp launch) {
  Resources resources = touches_by_resource(launch);
  if (resources.empty()) return;
  uint32_t next_resource = *llvm::max_element(resources.keys()) + 1;
  for (const auto& [resource, touches] : resources)
    if (touches.size() > 1 && touches.size() <= most_accesses && is_written(touches))
      split(launch, touches, next_resource);

  resources = touches_by_resource(launch);
  // A flag that the launch only watches is set from outside, perhaps to say that an input is ready.
  if (llvm::any_of(resources.values(), [](ArrayRef<Touch> touches) {
        return !is_written(touches) && llvm::any_of(touches, is_ordered_load);
      }))
    return;
  for (const auto& [resource, touches] : resources)
    if (!is_written(touches))
      for (const Touch& touch : touches) touch.root.getDefiningOp<GlobalOp>().setConstant(true);
}

}  // namespace kiln::ir
