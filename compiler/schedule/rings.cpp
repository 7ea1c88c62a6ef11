#include "compiler/schedule/rings.h"

#include "compiler/analysis/tma.h"
#include "compiler/analysis/uniformity.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/overlap_products.h"
#include "compiler/schedule/padding.h"
#include "compiler/schedule/split_roles.h"
#include "compiler/schedule/stages.h"

namespace kiln::ir {

namespace {

constexpr int relay_slots = 2;

Value acquire(IrBuilder& at, Value pipeline, Side side) {
  at.where = pipeline.getLoc();
  return at.emit<AcquireOp>(pipeline, side).getSlot();
}

/// Whether `other` is loaded while `feed` still holds its stage.
bool interrupts(const Feed& feed, const Feed& other) {
  Block* block = feed.block();
  Operation* there = block->findAncestorOpInBlock(*other.loads.back());
  if (!there || there->isBeforeInBlock(feed.loads.front())) return false;
  there = block->findAncestorOpInBlock(*other.loads.front());
  SmallVector<Operation*> readers(feed.products.begin(), feed.products.end());
  for (LoadOp load : feed.loads) llvm::append_range(readers, load->getUsers());
  return !span_in(*block, readers).second->isBeforeInBlock(there);
}

/// The arithmetic on an atomic's result, and the values that it gives the loop around it. Both are
/// empty if anything else needs one of its steps.
std::pair<Operations, SmallVector<Value>> next_values_from(AtomicOp draw) {
  auto loop = draw->getParentOfType<scf::WhileOp>();
  Operation* first = loop ? loop.getAfterBody()->findAncestorOpInBlock(*draw) : nullptr;
  if (!first || !llvm::all_of(collect<Operation*>(first), [&](Operation* op) {
        return op == draw || is_control(op) || isMemoryEffectFree(op);
      }))
    return {};
  Operations work;
  SmallVector<Value> results;
  for (Operation* op = first; op != loop.getYieldOp(); op = op->getNextNode()) {
    if (op != first && !isMemoryEffectFree(op)) return {};
    work.insert(op);
    for (const Value result : op->getResults()) {
      if (!llvm::is_contained(loop.getYieldOp().getOperands(), result)) continue;
      if (result.getType() != draw.getType()) return {};
      results.push_back(result);
    }
  }
  return {work, results};
}

}  // namespace

bool Ring::can_take(const Feed& feed, ArrayRef<Value> multicast) const {
  // One engine must fill all of a ring's stages.
  const bool any_tensor = feed.loop() && feeds.front().loop() && are_all_tma({feed, feeds.front()});
  const auto are_alike = [&](LoadOp a, LoadOp b) {
    Access x = *Access::of(a), y = *Access::of(b);
    return a.getType() == b.getType() && x.contiguous_axis() == y.contiguous_axis() &&
           (x.global.getResource() == y.global.getResource() || any_tensor);
  };
  // In one loop, a product may hold its stage into the next iteration.
  return multicast == ArrayRef(multicast_) &&
         std::ranges::equal(feeds.front().loads, feed.loads, are_alike) &&
         llvm::none_of(feeds, [&](const Feed& own) {
           return own.loop() == feed.loop() || interrupts(own, feed) || interrupts(feed, own);
         });
}

std::vector<Ring> form_rings(ArrayRef<Feed> feeds, LaunchOp launch, const SharedLoads& shared) {
  const Uniformity uniformity(launch);
  const Value always = IrBuilder(launch).flag(true);
  const auto may_multicast = [&](LoadOp load) {
    if (!can_multicast(launch) || load.getNoTma() || !load.getIndices().empty() ||
        !TmaFit(*Access::of(load), false).possible() ||
        !cuts_evenly(*Access::of(load), static_cast<int>(launch.getCluster())))
      return Value();
    if (uniformity.is_shared(load)) return always;
    return llvm::is_contained(shared.loads, load) ? shared.condition : Value();
  };
  // Each role that reads a ring must take all of its stages.
  const bool may_merge = count_marked_roles(launch) == 1;
  std::vector<Ring> rings;
  for (const Feed& feed : feeds) {
    const auto multicast = llvm::map_to_vector<2>(feed.loads, may_multicast);
    auto ring = llvm::find_if(
        rings, [&](const Ring& known) { return may_merge && known.can_take(feed, multicast); });
    if (ring == rings.end())
      ring = rings.emplace(ring, feed, multicast);
    else
      ring->feeds.push_back(feed);
    ring->is_innermost |= feed.is_innermost(feeds);
  }
  return rings;
}

const Feed* Ring::feed_ending_in(Operation* op) const {
  const auto* found =
      llvm::find_if(feeds, [&](const Feed& feed) { return feed.loads.back() == op; });
  return found == feeds.end() ? nullptr : found;
}

void Ring::declare(IrBuilder at, Sharing sharing) {
  const Feed& first = feeds.front();
  for (LoadOp load : first.loads) buffers_.push_back(new_stages(at, load, stages));
  for (const Feed& feed : feeds)
    for (auto [load, multicast] : llvm::zip(feed.loads, multicast_))
      explain(load, fmt::format("load pipelined in {} stages{}", stages,
                                multicast ? ", multicast to the cluster" : ""));
  at.where = first.loads.front()->getLoc();
  pipeline_ = at.emit<PipelineOp>(stages, sharing);
}

void Ring::produce(IrBuilder at, const Feed& feed, const IRMapping& values) {
  const Value slot = acquire(at, pipeline_, Side::producer);
  for (auto [load, buffer, multicast] : llvm::zip(feed.loads, buffers_, multicast_)) {
    CopyOp copy = copy_to_stage(at, load, values, buffer, slot);
    copy.getBarriersMutable().assign(pipeline_);
    copy.getIndexMutable().assign(slot);
    copy.setMulticast(multicast && constant_of(multicast) != 0);
    if (!multicast || constant_of(multicast)) continue;
    auto branch = at.emit<scf::IfOp>(multicast, true);
    cast<CopyOp>(branch.getElseBodyBuilder().clone(*copy)).setMulticast(false);
    copy->moveBefore(branch.thenYield());
  }
}

void Ring::skip(IrBuilder at) const { at.emit<SkipOp>(pipeline_, at.i32(1)); }

void Ring::consume(bool hold) {
  for (const Feed& feed : feeds) {
    // The wait goes where the stage is first needed.
    SmallVector<Operation*> users;
    for (LoadOp load : feed.loads) {
      restore_padding(load);
      llvm::append_range(users, load->getUsers());
    }
    IrBuilder at(OpBuilder(span_in(*feed.block(), users).first), feed.loads.front()->getLoc());
    const Value slot = at.emit<AcquireOp>(pipeline_, Side::consumer).getSlot();
    // An operation that is about to go must not be the builder's place.
    at.setInsertionPoint(at.i32(0).getDefiningOp());
    for (auto [load, buffer] : llvm::zip(feed.loads, buffers_)) {
      // An epilogue has no registers for all of its tiles at once.
      const bool stays = feed.products.empty() && slot.getDefiningOp()->isBeforeInBlock(load);
      read_from_stage(stays ? IrBuilder(load) : at, load, buffer, slot, hold && can_hold(load));
    }
  }
}

void Ring::release_in(Block& block, ArrayRef<Operation*> readers, Value slot) const {
  Operation* last = span_in(block, readers).second;
  Operation* next = last ? last->getNextNode() : &block.front();
  while (isa<WaitOp>(next)) next = next->getNextNode();
  IrBuilder(OpBuilder(next), slot.getLoc()).emit<ReleaseOp>(pipeline_, slot, Signal::warps);
}

void Ring::release() {
  for (AcquireOp acquire : collect<AcquireOp>(pipeline_.getDefiningOp()->getParentOp())) {
    if (acquire.getPipeline() != pipeline_ || acquire.getSide() != Side::consumer) continue;
    Value slot = acquire.getSlot();
    Block* block = slot.getParentBlock();
    const SmallVector<Operation*> readers = readers_of_stage(slot);
    Operation* last = span_in(*block, readers).second;
    Value pending;
    for (Operation* reader : readers) {
      Operation* here = block->findAncestorOpInBlock(*reader);
      auto product = dyn_cast<MmaOp>(reader);
      // One that runs on in an inner loop is waited for just after that loop.
      const Value running =
          product && overlap_iterations(product) ? passed_out_to(block, product) : Value();
      if (running && (!pending || pending.getDefiningOp()->isBeforeInBlock(here)))
        pending = running;
    }
    // A branch may have much to do after its last reader.
    if (auto branch = dyn_cast<scf::IfOp>(last); branch && !pending && branch.elseBlock()) {
      for (Block* side : {branch.thenBlock(), branch.elseBlock()}) release_in(*side, readers, slot);
      continue;
    }
    while (isa_and_nonnull<WaitOp>(last->getNextNode())) last = last->getNextNode();
    IrBuilder at = IrBuilder::after(last);
    // Nothing else in this loop takes stages of this ring, so one may be held for long.
    if (pending)
      at.setInsertionPointToStart(
          &at.emit<AfterOp>(pending, false, true).getRegion().emplaceBlock());
    at.emit<ReleaseOp>(pipeline_, slot, Signal::warps);
  }
}

Relay::Relay(IrBuilder at, AtomicOp draw, Slice& slice) {
  std::tie(work_, results_) = next_values_from(draw);
  if (results_.empty() || slice.add(draw->getParentOp(), results_)) {
    work_.clear(), work_.insert(draw);
    results_ = {draw};
  }
  at.where = draw.getLoc();
  buffer_ = new_alloc(at, "tickets", relay_slots * std::ssize(results_), draw.getType());
  pipeline_ = at.emit<PipelineOp>(relay_slots, Sharing::all);
  explain(draw, "the producer runs this atomic, and passes its result on");
}

Value Relay::place_of(IrBuilder& at, Value slot, size_t index) const {
  return stage_of(at, buffer_,
                  at.add(at.mul(slot, std::ssize(results_)), static_cast<int64_t>(index)));
}

void Relay::send_after(IrBuilder at, Operation* op, const IRMapping& values) {
  if (op != work_.back()) return;
  const Value slot = acquire(at, pipeline_, Side::producer);
  for (auto [index, result] : llvm::enumerate(results_))
    store_window(at, place_of(at, slot, index), values.lookup(result));
  at.emit<CommitOp>(pipeline_, slot, Signal::once);
}

void Relay::receive() {
  IrBuilder at(work_.back());
  const Value slot = acquire(at, pipeline_, Side::consumer);
  for (auto [index, result] : llvm::enumerate(results_))
    result.replaceAllUsesWith(at.emit<LoadOp>(result.getType(), place_of(at, slot, index),
                                              ValueRange(), Value(), Value()));
  at.emit<ReleaseOp>(pipeline_, slot, Signal::warps);
  for (Operation* op : llvm::reverse(work_)) op->erase();
}

}  // namespace kiln::ir
