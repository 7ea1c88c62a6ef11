// Software pipelining. A product that lags moves into the next iteration, with all that needs it.
// Then the products of the new loop start early and are waited for late:
//
//   scf.for %j = 0 to %n {              %p = softmax(kiln.mma %q, k[0])
//     %s = kiln.mma %q, k[%j]           scf.for %j = 1 to %n {
//     %p = softmax(%s)            =>      %s = kiln.mma async %q, k[%j]
//     %acc = kiln.mma %p, v[%j]           %acc = kiln.mma async %p, v[%j - 1]
//   }                                     %p = softmax(kiln.wait %s); kiln.wait %acc
//                                       }
//                                       %acc = kiln.mma %p, v[%n - 1]

#include "compiler/schedule/reorder.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"
#include "compiler/schedule/dependences.h"
#include "runtime/dtype.h"

namespace kiln::ir {

namespace {

/// Makes a loop whose iteration ends the one before it, and then begins its own.
class Rotation {
 public:
  Rotation(const Dependences& body, std::span<const int> stages)
      : body_(body), loop_(body.loop()), at_(loop_) {
    for (auto [op, stage] : llvm::zip(body.ops, stages)) (stage > 0 ? late_ : early_).insert(op);
    for (Operation* op : late_) carry_inputs(op);
    carry_inputs(loop_.getBody()->getTerminator());
  }

  scf::ForOp rewrite() {
    skip_if_empty(loop_);
    at_.setInsertionPoint(loop_);
    const Value first = loop_.getLowerBound(), step = loop_.getStep();
    const Registers begun = begin(first, loop_.getInitArgs());
    auto steady = at_.emit<scf::ForOp>(at_.add(first, step), loop_.getUpperBound(), step, begun,
                                       nullptr, loop_.getUnsignedCmp());
    at_.setInsertionPointToStart(steady.getBody());
    const Registers next = begin(steady.getInductionVar(), finish(steady.getRegionIterArgs()));
    if (!next.empty()) at_.emit<scf::YieldOp>(next);
    at_.setInsertionPointAfter(steady);
    loop_->replaceAllUsesWith(finish(steady.getResults()));
    loop_.erase();
    return steady;
  }

 private:
  /// Finds what the late part of an iteration needs from its early part.
  void carry_inputs(Operation* user) {
    for (const Value input : body_.inputs_of(user)) {
      Operation* op = input.getDefiningOp();
      if (!op || early_.contains(op))
        carried_.insert(input);
      else if (!body_.is_node(op) && followed_.insert(op).second)
        carry_inputs(op);
    }
  }

  /// With the cheap operations that it needs.
  void repeat(Operation* op, IRMapping& values) {
    for (const Value input : body_.inputs_of(op))
      if (!values.contains(input)) repeat(input.getDefiningOp(), values);
    at_.clone(*op, values);
  }

  Registers begin(Value index, ValueRange arguments) {
    IRMapping values;
    values.map(loop_.getInductionVar(), index);
    values.map(loop_.getRegionIterArgs(), arguments);
    for (Operation* op : early_) repeat(op, values);
    return llvm::map_to_vector<8>(carried_, [&](Value value) { return values.lookup(value); });
  }

  Registers finish(ValueRange begun) {
    IRMapping values;
    for (auto [original, value] : llvm::zip_equal(carried_, begun)) {
      const int64_t multiple = original.getType().isInteger() ? known_multiple(original) : 1;
      values.map(original, multiple > 1 ? at_.emit<AssumeOp>(value, multiple, false) : value);
    }
    for (Operation* op : late_) repeat(op, values);
    return llvm::map_to_vector<8>(loop_.getYieldedValues(),
                                  [&](Value value) { return values.lookupOrDefault(value); });
  }

  const Dependences& body_;
  scf::ForOp loop_;
  IrBuilder at_;
  llvm::SetVector<Operation*> early_, late_;
  llvm::SetVector<Value> carried_;
  DenseSet<Operation*> followed_;
};

/// Takes one from the lag of each product that has any. Gives the new body, or null if none had.
Block* rotate(Block& block) {
  const Dependences body(block);
  SmallVector<int> lags;
  for (MmaOp product : body.products) {
    const int64_t lag = product->getAttrOfType<IntegerAttr>(lag_attribute).getInt();
    lags.push_back(lag > 0 ? 1 : 0);
    product->setAttr(lag_attribute, Builder(product).getI64IntegerAttr(lag - lags.back()));
  }
  if (!llvm::is_contained(lags, 1)) return nullptr;
  const std::optional<std::vector<int>> stages = modulo::stages_for(body.graph, lags);
  if (!stages || !body.loop()) fail(body.products.back(), "these lags cannot hold");
  return Rotation(body, *stages).rewrite().getBody();
}

void overlap(Block& block, Value turns) {
  const Dependences body(block);
  const std::vector<modulo::Step> steps = modulo::overlapped(body.graph);
  llvm::SetVector<Operation*> unplaced;
  for (Operation& op : block.without_terminator()) unplaced.insert(&op);
  DenseSet<Operation*> placed;
  IrBuilder at(block.getTerminator());
  const auto place_inputs = [&](const auto& self, Operation* user) -> void {
    for (const Value input : body.inputs_of(user)) {
      Operation* op = input.getDefiningOp();
      if (!unplaced.contains(op) || !placed.insert(op).second) continue;
      self(self, op);
      op->moveBefore(block.getTerminator());
    }
  };
  const auto is_start = [&](size_t i) { return modulo::starts_product(body.graph, steps, i); };
  for (auto [i, step] : llvm::enumerate(steps)) {
    Operation* op = body.ops[step.node];
    at.where = op->getLoc();
    if (step.waits) {
      // A product that has taken over the accumulator has a wait of its own.
      Value pending = op->getResult(0);
      const auto goes_on = [&](OpOperand& use) { return placed.contains(use.getOwner()); };
      if (llvm::all_of(pending.getUses(), goes_on)) continue;
      auto wait = at.emit<WaitOp>(pending);
      pending.replaceUsesWithIf(
          wait, [&](OpOperand& use) { return use.getOwner() != wait && !goes_on(use); });
      continue;
    }
    place_inputs(place_inputs, op);
    if (turns && is_start(i) && !is_start(i - 1)) at.emit<AcquireOp>(turns, Side::consumer);
    placed.insert(op);
    op->moveBefore(block.getTerminator());
    if (is_start(i)) cast<MmaOp>(op).setAsync(true);
    if (turns && is_start(i) && !is_start(i + 1)) at.emit<ReleaseOp>(turns, Value(), Signal::warps);
  }
  for (Operation* op : unplaced)
    if (!placed.contains(op)) op->moveBefore(block.getTerminator());
}

}  // namespace

void reorder(Block& block, const Schedule& schedule, Value turns) {
  for (auto [index, product] : llvm::enumerate(block.getOps<MmaOp>()))
    product->setAttr(lag_attribute, Builder(product).getI64IntegerAttr(schedule.lag_of(index)));
  Block* body = &block;
  while (Block* rotated = rotate(*body)) body = rotated;
  if (schedule.overlap) overlap(*body, turns);
}

void load_scalars_before(AcquireOp wait) {
  auto loop = dyn_cast<scf::ForOp>(wait->getParentOp());
  if (!loop) return;
  // Longer products hide a load themselves, and finding its address first would only delay them.
  constexpr double longest_cycles = 512;
  double flops = 0;
  for (MmaOp op : collect<MmaOp>(loop))
    flops += static_cast<double>(product(shape_of(op)) * shape_of(op.getB())[0] *
                                 size_of(dtype_named(op.getDtype()).value_or(f32)));
  if (flops * Team(loop).copies > longest_cycles * rates_of(target_of(loop)).tensor_flops) return;

  const auto follows = [&](Operation* op) {
    return op->getBlock() == loop.getBody() && wait->isBeforeInBlock(op);
  };
  for (LoadOp load : llvm::to_vector(loop.getBody()->getOps<LoadOp>())) {
    Operations sources;
    if (!follows(load) || is_tile(load) || !loads_constant(load) ||
        !add_sources(load->getOperands(), loop, loop.getInductionVar(), sources) ||
        !llvm::all_of(sources, isMemoryEffectFree))
      continue;
    sources.insert(load);
    for (Operation* op : sources)
      if (follows(op)) op->moveBefore(wait);
  }
}

}  // namespace kiln::ir
