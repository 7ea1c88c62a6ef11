#include "compiler/schedule/rings.h"

#include "compiler/analysis/tma.h"
#include "compiler/analysis/uniformity.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/overlap_products.h"
#include "compiler/schedule/stages.h"

namespace kiln::ir {

namespace {

constexpr int relay_slots = 2;

Value new_barriers(OpBuilder& builder, Location where, StringRef name, int count, int arrivals) {
  return BarriersOp::create(builder, where, builder.getType<BarriersType>(), name, count, arrivals,
                            IntegerAttr());
}

/// A new barrier passes parity 1, so the first time round nothing waits.
void await_empty(OpBuilder& builder, Value empty, const Position& position) {
  const Location where = empty.getLoc();
  AwaitOp::create(
      builder, where, empty, position.slot,
      arith::XOrIOp::create(builder, where, position.parity, integer(builder, where, 1)));
}

TmaFit fit_of(LoadOp load) { return {*Access::of(load), false}; }

/// Whether `other` is loaded while `feed` still holds its stage.
bool interrupts(const Feed& feed, const Feed& other) {
  Block* block = feed.block();
  Operation* there = block->findAncestorOpInBlock(*other.loads.back());
  if (!there || there->isBeforeInBlock(feed.loads.front())) return false;
  there = block->findAncestorOpInBlock(*other.loads.front());
  SmallVector<Operation*> readers(feed.products.begin(), feed.products.end());
  for (LoadOp load : feed.loads) llvm::append_range(readers, load->getUsers());
  return llvm::any_of(readers, [&](Operation* reader) {
    return !block->findAncestorOpInBlock(*reader)->isBeforeInBlock(there);
  });
}

}  // namespace

bool Ring::can_take(const Feed& feed, ArrayRef<bool> multicast) const {
  const auto are_alike = [](LoadOp a, LoadOp b) {
    Access x = *Access::of(a), y = *Access::of(b);
    return a.getType() == b.getType() && x.global.getResource() == y.global.getResource() &&
           x.contiguous_axis() == y.contiguous_axis();
  };
  // In one loop, a product may hold its stage into the next iteration.
  return multicast == ArrayRef(multicast_) &&
         std::ranges::equal(feeds.front().loads, feed.loads, are_alike) &&
         llvm::none_of(feeds, [&](const Feed& own) {
           return own.loop() == feed.loop() || interrupts(own, feed) || interrupts(feed, own);
         });
}

std::vector<Ring> form_rings(ArrayRef<Feed> feeds, LaunchOp launch) {
  const Uniformity uniformity(launch);
  const auto may_multicast = [&](LoadOp load) {
    return launch.getCluster() > 1 && !load.getNoTma() && fit_of(load).possible() &&
           load.getIndices().empty() && uniformity.of(load.getWindow()) == Varies::by_cluster &&
           uniformity.of_reaching(load) == Varies::by_cluster;
  };
  std::vector<Ring> rings;
  for (const Feed& feed : feeds) {
    const auto multicast = llvm::map_to_vector<2>(feed.loads, may_multicast);
    auto ring =
        llvm::find_if(rings, [&](const Ring& known) { return known.can_take(feed, multicast); });
    if (ring == rings.end())
      ring = rings.emplace(ring, feed, multicast);
    else
      ring->feeds.push_back(feed);
    ring->is_innermost |= feed.is_innermost(feeds);
  }
  return rings;
}

bool Ring::is_all_tma() const {
  return llvm::all_of(feeds, [](const Feed& feed) {
    return llvm::all_of(feed.loads,
                        [](LoadOp load) { return !load.getNoTma() && fit_of(load).certain(); });
  });
}

const Feed* Ring::feed_ending_in(Operation* op) const {
  const auto* found =
      llvm::find_if(feeds, [&](const Feed& feed) { return feed.loads.back() == op; });
  return found == feeds.end() ? nullptr : found;
}

void Ring::declare(OpBuilder& builder) {
  const Feed& first = feeds.front();
  for (LoadOp load : first.loads) buffers_.push_back(new_stages(builder, load, stages));
  for (const Feed& feed : feeds)
    for (auto [load, multicast] : llvm::zip(feed.loads, multicast_))
      explain(load, fmt::format("load pipelined in {} stages{}", stages,
                                multicast ? ", multicast to the cluster" : ""));
  LoadOp load = first.loads.front();
  const int blocks =
      is_multicast() ? static_cast<int>(load->getParentOfType<LaunchOp>().getCluster()) : 1;
  full_ = new_barriers(builder, load.getLoc(), "full", stages, first.loads.size());
  empty_ = new_barriers(builder, load.getLoc(), "empty", stages, Team(load).warps * blocks);
  for (const Value barriers : {full_, empty_})
    if (is_multicast()) barriers.getDefiningOp()->setAttr(drained_attribute, builder.getUnitAttr());
}

void Ring::produce(OpBuilder& builder, const Feed& feed, const IRMapping& values) {
  const Position position = filling_.step(builder, empty_.getLoc(), stages);
  await_empty(builder, empty_, position);
  const auto repeated = [&](Value v) { return v ? values.lookupOrDefault(v) : v; };
  for (auto [original, buffer, multicast] : llvm::zip(feed.loads, buffers_, multicast_)) {
    LoadOp load = original;
    const Location where = load.getLoc();
    CopyOp::create(builder, where, builder.getType<TokenType>(), repeated(load.getWindow()),
                   stage_of(builder, where, buffer, position.slot), full_, position.slot,
                   load.getNoTma() ? Engine::no_tma : Engine::any, load.getCaching(), multicast,
                   false, false, llvm::map_to_vector(load.getIndices(), repeated),
                   repeated(load.getMask()), load.getIndexAxes());
  }
}

void Ring::consume() {
  for (const Feed& feed : feeds) {
    // The wait goes where the stage is first needed.
    Operation* first = nullptr;
    for (LoadOp load : feed.loads) {
      for (Operation* user : load->getUsers()) {
        Operation* here = feed.block()->findAncestorOpInBlock(*user);
        if (!first || here->isBeforeInBlock(first)) first = here;
      }
    }
    OpBuilder builder(first);
    const Location where = feed.loads.front()->getLoc();
    const Position position = reading_.step(builder, where, stages);
    AwaitOp::create(builder, where, full_, position.slot, position.parity);
    // An operation that is about to go must not be the builder's place.
    builder.setInsertionPoint(integer(builder, where, 0).getDefiningOp());
    for (auto [load, buffer] : llvm::zip(feed.loads, buffers_))
      read_from_stage(builder, load, buffer, position.slot);
    slots_.push_back(position.slot);
  }
}

void Ring::release() {
  for (const Value slot : slots_) {
    Block* block = slot.getParentBlock();
    Operation* last = nullptr;
    Value pending;
    SmallVector<Operation*> readers;
    for (Operation* window : slot.getUsers())
      if (isa<WindowOp>(window)) llvm::append_range(readers, window->getUsers());
    for (Operation* reader : readers) {
      Operation* here = block->findAncestorOpInBlock(*reader);
      auto product = dyn_cast<MmaOp>(reader);
      // One that runs on in an inner loop is waited for just after that loop.
      const Value running =
          product && overlap_iterations(product) ? passed_out_to(block, product) : Value();
      if (running && (!pending || pending.getDefiningOp()->isBeforeInBlock(here)))
        pending = running;
      if (!last || last->isBeforeInBlock(here)) last = here;
    }
    while (isa_and_nonnull<WaitOp>(last->getNextNode())) last = last->getNextNode();
    OpBuilder builder(last);
    builder.setInsertionPointAfter(last);
    // Nothing else in this loop takes stages of this ring, so one may be held for long.
    if (pending)
      builder.setInsertionPointToStart(
          &AfterOp::create(builder, last->getLoc(), pending, false, true)
               .getRegion()
               .emplaceBlock());
    ArriveOp::create(builder, last->getLoc(), empty_, slot, Value(), is_multicast());
  }
}

void Ring::finish(RoleOp consumer, RoleOp producer) {
  reading_.resolve(*consumer.getBody());
  Position position = filling_.resolve(*producer.getBody());
  // A block must outlive its peers' releases.
  OpBuilder builder = OpBuilder::atBlockEnd(producer.getBody());
  for (int i = 0; is_multicast() && i < stages; ++i) {
    await_empty(builder, empty_, position);
    position = advanced(builder, empty_.getLoc(), position, stages);
  }
}

Relay::Relay(OpBuilder& builder, AtomicOp draw) : draw_(draw) {
  const Location where = draw.getLoc();
  values_ = AllocOp::create(builder, where, builder.getType<MemoryType>(draw.getType(), 1),
                            "tickets", relay_slots, StorageAttr(), IntegerAttr());
  full_ = new_barriers(builder, where, "ticket drawn", relay_slots, 1);
  empty_ = new_barriers(builder, where, "ticket read", relay_slots, Team(draw).warps);
  explain(draw, "the producer runs this atomic, and passes its result on");
}

void Relay::send_after(OpBuilder& builder, Operation* op, const IRMapping& values) {
  if (op != draw_) return;
  const Location where = op->getLoc();
  const Position position = sending_.step(builder, where, relay_slots);
  await_empty(builder, empty_, position);
  store_window(builder, where, stage_of(builder, where, values_, position.slot),
               values.lookup(draw_.getResult()));
  ArriveOp::create(builder, where, full_, position.slot, Value(), false, true);
}

void Relay::receive(RoleOp consumer, RoleOp producer) {
  OpBuilder builder(draw_);
  const Location where = draw_.getLoc();
  RingWalk receiving;
  const Position position = receiving.step(builder, where, relay_slots);
  AwaitOp::create(builder, where, full_, position.slot, position.parity);
  draw_.replaceAllUsesWith(LoadOp::create(builder, where, draw_.getType(),
                                          stage_of(builder, where, values_, position.slot),
                                          ValueRange(), Value(), Value())
                               .getResult());
  ArriveOp::create(builder, where, empty_, position.slot, Value());
  draw_.erase();
  receiving.resolve(*consumer.getBody());
  sending_.resolve(*producer.getBody());
}

}  // namespace kiln::ir
