// The launch's body becomes a consumer role. A producer role repeats the part of it that finds the
// products' operands, and copies them into rings of shared buffers, as `pipeline` would.

#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/feeds.h"
#include "kiln/compiler/passes/passes.h"
#include "kiln/compiler/passes/prefetch_loops.h"
#include "kiln/compiler/passes/stages.h"

namespace kiln::ir {

namespace {

constexpr int most_stages = 8;

struct Ring : Feed {
  int stages = 1;
  SmallVector<Value, 2> buffers;
  Value full, empty;
  bool multicast = false;
};

Value integer(OpBuilder& builder, Location where, int64_t value) {
  return arith::ConstantIntOp::create(builder, where, value, 32);
}

bool by_tma(LoadOp load) { return !load.getNoTma() && tma_axes(*Access::of(load)); }

/// Gives `op` more results, which `body` computes in the region that holds `site` from `initial`,
/// or in a loop from the last trip's.
ValueRange add_results(Operation* op, Operation* site, ValueRange initial,
                       function_ref<SmallVector<Value>(ValueRange)> body) {
  IRRewriter rewriter(op);
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    const auto yields = [&](OpBuilder&, Location, ArrayRef<BlockArgument> carried) {
      return body(carried);
    };
    return (*loop.replaceWithAdditionalYields(rewriter, initial, false, yields))
        ->getResults()
        .take_back(initial.size());
  }
  for (Region& region : op->getRegions()) {
    Operation* yield = region.front().getTerminator();
    yield->insertOperands(yield->getNumOperands(), region.isAncestor(site->getParentRegion())
                                                       ? body(initial)
                                                       : llvm::to_vector(initial));
  }
  auto branch = cast<scf::IfOp>(op);
  auto wider = scf::IfOp::create(rewriter, op->getLoc(), branch.thenYield().getOperandTypes(),
                                 branch.getCondition(), false, false);
  for (auto [from, to] : llvm::zip(op->getRegions(), wider->getRegions())) to.takeBody(from);
  rewriter.replaceOp(op, wider.getResults().drop_back(initial.size()));
  return wider.getResults().take_back(initial.size());
}

SmallVector<Value> advanced(OpBuilder& builder, Location where, ValueRange position, int stages) {
  const Value next = arith::AddIOp::create(builder, where, position[0], integer(builder, where, 1));
  const Value wraps = arith::CmpIOp::create(builder, where, arith::CmpIPredicate::eq, next,
                                            integer(builder, where, stages));
  const Value flip = arith::ExtUIOp::create(builder, where, next.getType(), wraps);
  return {arith::SelectOp::create(builder, where, wraps, integer(builder, where, 0), next),
          arith::XOrIOp::create(builder, where, position[1], flip)};
}

void await_empty(OpBuilder& builder, Location where, const Ring& ring, ValueRange position) {
  AwaitOp::create(builder, where, ring.empty, position[0],
                  arith::XOrIOp::create(builder, where, position[1], integer(builder, where, 1)));
}

/// Makes `site`'s two results the slot and parity of a position that advances each time it is
/// passed. Gives the position after `around`, an operation that holds the site, or the site itself.
SmallVector<Value> carry_position(Operation* site, Operation* around, ValueRange position,
                                  int stages) {
  if (around != site) {
    Operation* inner = site;
    while (inner->getParentOp() != around) inner = inner->getParentOp();
    return add_results(around, site, position,
                       [&](ValueRange own) { return carry_position(site, inner, own, stages); });
  }
  OpBuilder builder(site);
  site->replaceAllUsesWith(position);
  return advanced(builder, site->getLoc(), position, stages);
}

/// Lets a product run on into the next trip, if all that its loop does with the result is to pass
/// it back as the accumulator.
bool overlap_trips(MmaOp product) {
  if (product.getAsync()) return true;
  auto loop = dyn_cast<scf::ForOp>(product->getParentOp());
  if (!loop || is_tile(product.getA()) || is_tile(product.getB()) || product.getPositions() ||
      !product->hasOneUse())
    return false;
  // An outer loop has one stage, which must be free before the next trip can start.
  if (collect<scf::ForOp>(loop).size() > 1) return false;
  OpOperand& use = *product->use_begin();
  if (use.getOwner() != loop.getBody()->getTerminator() || !product.getAccumulator().hasOneUse() ||
      product.getAccumulator() != loop.getRegionIterArgs()[use.getOperandNumber()])
    return false;
  product.setAsync(true);
  OpBuilder builder(loop);
  builder.setInsertionPointAfter(loop);
  Value result = loop.getResult(use.getOperandNumber());
  auto wait = WaitOp::create(builder, product.getLoc(), result.getType(), result);
  result.replaceAllUsesExcept(wait, wait);
  return true;
}

class Pipeliner {
 public:
  Pipeliner(LaunchOp launch, Slice slice, ArrayRef<Feed> feeds)
      : launch_(launch), slice_(std::move(slice)) {
    for (const Feed& feed : feeds) rings_.push_back({feed});
  }

  /// False if not even two stages fit.
  bool choose_stages() {
    const auto is_innermost = [&](const Ring& ring) {
      auto loop = ring.loads.front()->getParentOfType<scf::ForOp>();
      return loop && llvm::none_of(rings_, [&](const Ring& other) {
               auto its_loop = other.loads.front()->getParentOfType<scf::ForOp>();
               return its_loop && loop->isProperAncestor(its_loop);
             });
    };
    int64_t per_stage = 0, once = 0;
    SmallVector<LoadOp> loads;
    for (const Ring& ring : rings_) {
      (is_innermost(ring) ? per_stage : once) += ring.bytes();
      loads.append(ring.loads);
    }
    if (per_stage == 0) return false;
    const int stages = count_stages(launch_, loads, per_stage, once, most_stages);
    if (stages < 2)
      explain(rings_.back().loads.front(),
              "loop not pipelined: two stages do not fit in shared memory");
    for (Ring& ring : rings_) ring.stages = is_innermost(ring) ? stages : 1;
    return stages >= 2;
  }

  void rewrite(Block::iterator start) {
    Block& body = *launch_.getBody();
    OpBuilder builder = OpBuilder::atBlockEnd(&body);
    auto [consumer, producer] = make_roles(builder);
    consumer.getBody()->getOperations().splice(consumer.getBody()->end(), body.getOperations(),
                                               start, consumer->getIterator());
    builder.setInsertionPoint(consumer);
    for (Ring& ring : rings_) declare(builder, ring);

    IRMapping values;
    builder.setInsertionPointToStart(producer.getBody());
    repeat(builder, *consumer.getBody(), values);
    SmallVector<Operation*> taken;
    for (Ring& ring : rings_) taken.push_back(consume(ring));
    for (auto [ring, site] : llvm::zip(rings_, taken)) release(ring, site->getResult(0));

    for (auto [site, ring] : sites_) {
      Block* top = site->getParentOfType<RoleOp>().getBody();
      builder.setInsertionPointToStart(top);
      const Value zero = integer(builder, site->getLoc(), 0);
      const bool drains = ring->multicast && top == producer.getBody();
      SmallVector<Value> position =
          carry_position(site, top->findAncestorOpInBlock(*site), {zero, zero}, ring->stages);
      // A block must outlive its peers' releases.
      builder.setInsertionPointToEnd(top);
      for (int i = 0; drains && i < ring->stages; ++i) {
        await_empty(builder, site->getLoc(), *ring, position);
        position = advanced(builder, site->getLoc(), position, ring->stages);
      }
      site->erase();
    }
  }

 private:
  std::pair<RoleOp, RoleOp> make_roles(OpBuilder& builder) {
    const bool all_tma =
        llvm::all_of(rings_, [](const Ring& ring) { return llvm::all_of(ring.loads, by_tma); });
    const int warps = static_cast<int>(launch_.getWarps()),
              blocks = std::max<int>(1, launch_.getOccupancy());
    const bool budgets =
        target_of(launch_).register_budgets && warps % 4 == 0 && (warps + 4) * blocks > 8;
    const int helpers = all_tma && !budgets ? 1 : 4;
    // What each of the block's threads starts with is shared out again.
    const int pool = 2048 / blocks / (warps + helpers) / 8 * 8 * (warps + helpers);
    const int few = std::min(pool / (warps + helpers), all_tma ? (warps > 8 ? 32 : 40) : 88);
    const int many = std::min(240, (pool - few * helpers) / warps / 8 * 8);
    auto consumer =
        RoleOp::create(builder, launch_.getLoc(), "consumer", 0, warps, 1, budgets ? many : 0);
    auto producer =
        RoleOp::create(builder, launch_.getLoc(), "producer", warps, helpers, 1, budgets ? few : 0);
    consumer.getRegion().emplaceBlock();
    producer.getRegion().emplaceBlock();
    launch_.setWarps(warps + helpers);
    explain(launch_,
            fmt::format("roles: a consumer of {} warps and a producer of {}", warps, helpers));
    return {consumer, producer};
  }

  bool may_multicast(LoadOp load) {
    return launch_.getCluster() > 1 && by_tma(load) && load.getIndices().empty() &&
           is_same_in_cluster(load.getWindow()) && is_reached_alike(load);
  }

  void declare(OpBuilder& builder, Ring& ring) {
    const Location where = ring.loads.front().getLoc();
    for (LoadOp load : ring.loads) {
      ring.buffers.push_back(new_stages(builder, load, ring.stages));
      ring.multicast |= may_multicast(load);
      explain(load, fmt::format("load pipelined in {} stages{}", ring.stages,
                                may_multicast(load) ? ", multicast to the cluster" : ""));
    }
    const int releases = Team(ring.products.front()).warps *
                         (ring.multicast ? static_cast<int>(launch_.getCluster()) : 1);
    const Type type = builder.getType<BarriersType>();
    ring.full = BarriersOp::create(builder, where, type, "full", ring.stages, ring.loads.size(),
                                   IntegerAttr());
    ring.empty =
        BarriersOp::create(builder, where, type, "empty", ring.stages, releases, IntegerAttr());
    for (const Value barriers : {ring.full, ring.empty})
      if (ring.multicast)
        barriers.getDefiningOp()->setAttr(drained_attribute, builder.getUnitAttr());
  }

  /// Stands for the ring's position until `carry_position` computes it.
  Operation* add_site(OpBuilder& builder, const Ring& ring) {
    const Type type = builder.getI32Type();
    Operation* site = UnrealizedConversionCastOp::create(builder, ring.loads.front()->getLoc(),
                                                         {type, type}, ValueRange());
    sites_.emplace_back(site, &ring);
    return site;
  }

  void produce(OpBuilder& builder, const Ring& ring, IRMapping& values) {
    Operation* site = add_site(builder, ring);
    const Value slot = site->getResult(0);
    await_empty(builder, site->getLoc(), ring, site->getResults());
    for (auto [original, buffer] : llvm::zip(ring.loads, ring.buffers)) {
      LoadOp load = original;
      const Location where = load.getLoc();
      const Value stage = stage_of(builder, where, buffer, slot);
      const auto repeated = [&](Value v) { return v ? values.lookupOrDefault(v) : v; };
      CopyOp::create(builder, where, builder.getType<TokenType>(), repeated(load.getWindow()),
                     stage, ring.full, slot, load.getNoTma() ? Engine::no_tma : Engine::any,
                     load.getCaching(), may_multicast(load), false, false,
                     llvm::map_to_vector(load.getIndices(), repeated), repeated(load.getMask()),
                     load.getIndexAxes());
    }
  }

  /// Copies the slice's part of `block`.
  void repeat(OpBuilder& builder, Block& block, IRMapping& values) {
    for (Operation& op : block) {
      if (slice_.contains(&op)) {
        if (op.getNumRegions() > 0)
          repeat_control(builder, &op, values);
        else
          builder.clone(op, values);
      }
      for (const Ring& ring : rings_)
        if (ring.loads.back() == &op) produce(builder, ring, values);
    }
  }

  void repeat_control(OpBuilder& builder, Operation* op, IRMapping& values) {
    const auto kept =
        llvm::filter_to_vector(op->getResults(), [&](Value v) { return slice_.contains(v); });
    const auto mapped = [&](ValueRange all) {
      return llvm::map_to_vector(kept, [&](OpResult result) {
        return values.lookupOrDefault(all[result.getResultNumber()]);
      });
    };
    const auto operand = [&](int index) { return values.lookupOrDefault(op->getOperand(index)); };
    Operation* copy = nullptr;
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      auto twin = scf::ForOp::create(builder, op->getLoc(), operand(0), operand(1), operand(2),
                                     mapped(loop.getInitArgs()),
                                     [](OpBuilder&, Location, Value, ValueRange) {});
      values.map(loop.getInductionVar(), twin.getInductionVar());
      for (auto [result, argument] : llvm::zip(kept, twin.getRegionIterArgs()))
        values.map(loop.getRegionIterArgs()[result.getResultNumber()], argument);
      copy = twin;
    } else {
      const auto types = llvm::map_to_vector(kept, [](Value v) { return v.getType(); });
      copy = scf::IfOp::create(builder, op->getLoc(), types, operand(0), true, true);
    }
    for (auto [from, to] : llvm::zip(op->getRegions(), copy->getRegions())) {
      OpBuilder inside = OpBuilder::atBlockEnd(&to.front());
      if (!from.empty()) repeat(inside, from.front(), values);
      scf::YieldOp::create(inside, op->getLoc(),
                           from.empty() ? SmallVector<Value>()
                                        : mapped(from.front().getTerminator()->getOperands()));
    }
    values.map(kept, copy->getResults());
  }

  /// Waits for the stage where it is first needed. Gives the site.
  Operation* consume(Ring& ring) {
    Block* block = ring.block();
    Operation* first = nullptr;
    for (LoadOp load : ring.loads) {
      for (Operation* user : load->getUsers()) {
        Operation* here = block->findAncestorOpInBlock(*user);
        if (!first || here->isBeforeInBlock(first)) first = here;
      }
    }
    OpBuilder builder(first);
    Operation* site = add_site(builder, ring);
    AwaitOp::create(builder, site->getLoc(), ring.full, site->getResult(0), site->getResult(1));
    // An operation that is about to go must not be the builder's place.
    Operation* mark = integer(builder, site->getLoc(), 0).getDefiningOp();
    builder.setInsertionPoint(mark);
    for (auto [load, buffer] : llvm::zip(ring.loads, ring.buffers))
      read_from_stage(builder, load, buffer, site->getResult(0));
    return site;
  }

  void release(const Ring& ring, Value slot) {
    Block* block = slot.getParentBlock();
    Operation* last = nullptr;
    MmaOp pending;
    SmallVector<Operation*> readers;
    for (const Value buffer : ring.buffers)
      for (const Touch& touch : touches_on(buffer, launch_))
        if (block->findAncestorOpInBlock(*touch.op)) readers.push_back(touch.op);
    for (Operation* reader : readers) {
      Operation* here = block->findAncestorOpInBlock(*reader);
      auto product = dyn_cast<MmaOp>(reader);
      const bool overlaps = product && overlap_trips(product);
      if (overlaps && here != reader) here = here->getNextNode();  // The wait after its loop.
      if (overlaps && here == reader && (!pending || pending->isBeforeInBlock(here)))
        pending = product;
      if (!last || last->isBeforeInBlock(here)) last = here;
    }
    OpBuilder builder(last);
    builder.setInsertionPointAfter(last);
    while (isa_and_nonnull<WaitOp>(
        builder.getInsertionPoint() == block->end() ? nullptr : &*builder.getInsertionPoint()))
      builder.setInsertionPointAfter(&*builder.getInsertionPoint());
    if (pending)
      builder.setInsertionPointToStart(
          &AfterOp::create(builder, last->getLoc(), pending).getRegion().emplaceBlock());
    ArriveOp::create(builder, last->getLoc(), ring.empty, slot, Value(), ring.multicast);
  }

  LaunchOp launch_;
  Slice slice_;
  SmallVector<Ring> rings_;
  SmallVector<std::pair<Operation*, const Ring*>> sites_;
};

}  // namespace

void pipeline_loops(LaunchOp launch) {
  if (collect<MmaOp>(launch).empty() || !collect<RoleOp>(launch).empty()) return;
  Slice slice;
  const SmallVector<Feed> feeds = find_feeds(launch, slice);
  if (feeds.empty()) return;
  const auto decline = [&](const std::string& reason) {
    explain(feeds.back().loads.front(), "loop not pipelined: " + reason);
  };
  if (launch.getStages() == 1) return decline("the author asked for one stage");
  if (!target_of(launch).register_budgets && prefetch_loops(launch, feeds)) return;
  if (launch.getWarps() > 28) return decline("there is no room for a producer's warps");

  // Instructions at the very start, such as a wait for the previous launch, are for both roles.
  const Block::iterator start = llvm::find_if(*launch.getBody(), [](Operation& op) {
    return !isa<PtxOp>(op) || op.getNumOperands() + op.getNumResults() > 0;
  });
  for (Operation* op : collect<Operation*>(launch)) {
    auto sync = dyn_cast<SyncOp>(op);
    const bool leads = op->getBlock() == launch.getBody() && op->isBeforeInBlock(&*start);
    if ((isa<PtxOp, BarriersOp, CellsOp>(op) && !leads) || (sync && sync.getCluster()) ||
        reaches_other_blocks(op))
      return decline("the author synchronises by hand at " + describe(op->getLoc()));
  }
  Pipeliner pipeliner(launch, std::move(slice), feeds);
  if (pipeliner.choose_stages()) pipeliner.rewrite(start);
}

}  // namespace kiln::ir
