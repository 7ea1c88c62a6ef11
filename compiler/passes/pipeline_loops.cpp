// The launch's body becomes a consumer role. A producer role repeats the part of it that finds the
// products' operands, and copies them into rings of shared buffers, as `pipeline` would.

#include "kiln/compiler/ir/uses.h"
#include "kiln/compiler/passes/feeds.h"
#include "kiln/compiler/passes/overlap_launches.h"
#include "kiln/compiler/passes/pair_trips.h"
#include "kiln/compiler/passes/passes.h"
#include "kiln/compiler/passes/prefetch_loops.h"
#include "kiln/compiler/passes/stages.h"
#include "kiln/compiler/passes/turns.h"

namespace kiln::ir {

namespace {

constexpr int most_stages = 8;

struct Ring : Feed {
  int stages = 1;
  SmallVector<Value, 2> buffers;
  Value full, empty;
  bool multicast = false;
  RingWalk filling, reading;
};

Value integer(OpBuilder& builder, Location where, int64_t value) {
  return arith::ConstantIntOp::create(builder, where, value, 32);
}

bool by_tma(LoadOp load) { return !load.getNoTma() && tma_axes(*Access::of(load)); }

void await_empty(OpBuilder& builder, Location where, const Ring& ring, const Position& position) {
  AwaitOp::create(
      builder, where, ring.empty, position.slot,
      arith::XOrIOp::create(builder, where, position.parity, integer(builder, where, 1)));
}

/// Whether a product can have the next trip's operands in registers beside this trip's.
bool has_room_for_two(MmaOp product) {
  const auto words = [&](Value tile) {
    return tile && is_tile(tile)
               ? ir::product(shape_of(tile)) * bytes_of(getElementTypeOrSelf(tile)) / 4
               : 0;
  };
  const int64_t needed =
      words(product) + 2 * (words(product.getA()) + words(product.getPositions()));
  const Team team(product);
  return target_of(product).wgmma && shape_of(product)[1] > 16 &&
         needed <= team.threads() * (team.warps * team.copies > 8 ? 128 : 208) /
                       std::max<int>(1, product->getParentOfType<LaunchOp>().getOccupancy());
}

/// Lets a product run on into the next trip, if all that its loop does with the result is to pass
/// it back as the accumulator.
bool overlap_trips(MmaOp product) {
  if (product.getAsync()) return true;
  auto loop = dyn_cast<scf::ForOp>(product->getParentOp());
  const bool reads_registers = is_tile(product.getA()) || product.getPositions();
  if (!loop || is_tile(product.getB()) || !product->hasOneUse() ||
      (reads_registers && (!has_room_for_two(product) || collect<MmaOp>(loop).size() > 1)))
    return false;
  // An outer loop has one stage, which must be free before the next trip can start.
  if (collect<scf::ForOp>(loop).size() > 1) return false;
  OpOperand& use = *product->use_begin();
  if (use.getOwner() != loop.getBody()->getTerminator() || !product.getAccumulator().hasOneUse() ||
      product.getAccumulator() != loop.getRegionIterArgs()[use.getOperandNumber()])
    return false;
  product.setAsync(true);
  if (reads_registers) loop->setAttr(paired_trips_attribute, UnitAttr::get(loop.getContext()));
  OpBuilder builder(loop);
  builder.setInsertionPointAfter(loop);
  Value result = loop.getResult(use.getOperandNumber());
  auto wait = WaitOp::create(builder, product.getLoc(), result.getType(), result);
  result.replaceAllUsesExcept(wait, wait);
  return true;
}

class Pipeliner {
 public:
  Pipeliner(LaunchOp launch, Slice slice, ArrayRef<Feed> feeds, std::optional<Turns> turns)
      : launch_(launch), slice_(std::move(slice)), turns_(std::move(turns)) {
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
    const auto fitting = [&] {
      return count_stages(launch_, loads, per_stage, once, most_stages, copies());
    };
    if (turns_ && (fitting() < 3 || (is_crowded() && !all_by_tma()))) {
      explain(launch_, "consumers do not take turns: there is no room for a second");
      turns_.reset();
    }
    const int stages = fitting();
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
    slice_.repeat(builder, *consumer.getBody(), values,
                  [&](OpBuilder& here, Operation* op, IRMapping& repeated) {
                    if (Ring* ring = ring_ending_in(op)) produce(here, *ring, repeated);
                  });
    if (turns_)
      turns_->split_trips(consumer, [&](OpBuilder& here, Operation* op, IRMapping&) {
        if (Ring* ring = ring_ending_in(op)) ring->reading.step(here, op->getLoc());
      });
    const bool all_tma = all_by_tma();
    const auto slots = llvm::map_to_vector(rings_, consume);
    for (auto [ring, slot] : llvm::zip(rings_, slots)) release(ring, slot);
    if (turns_) turns_->order_products(consumer);
    // Other copies would lose their read-only loads.
    if (all_tma) overlap_launches(launch_, consumer, producer);

    for (Ring& ring : rings_) {
      ring.reading.resolve(*consumer.getBody(), ring.stages);
      Position position = ring.filling.resolve(*producer.getBody(), ring.stages);
      // A block must outlive its peers' releases.
      builder.setInsertionPointToEnd(producer.getBody());
      for (int i = 0; ring.multicast && i < ring.stages; ++i) {
        await_empty(builder, ring.empty.getLoc(), ring, position);
        position = advanced(builder, ring.empty.getLoc(), position, ring.stages);
      }
    }
  }

 private:
  int copies() const { return turns_ ? Turns::copies : 1; }

  bool all_by_tma() const {
    return llvm::all_of(rings_, [](const Ring& ring) { return llvm::all_of(ring.loads, by_tma); });
  }

  /// Whether an accumulator leaves its threads so few registers that the producer must go without.
  bool is_crowded() {
    const int64_t threads = int64_t{32} * launch_.getWarps();
    return llvm::any_of(collect<MmaOp>(launch_),
                        [&](MmaOp op) { return product(shape_of(op)) >= 192 * threads; });
  }

  Ring* ring_ending_in(Operation* op) {
    auto* found = llvm::find_if(rings_, [&](const Ring& ring) { return ring.loads.back() == op; });
    return found == rings_.end() ? nullptr : found;
  }

  std::pair<RoleOp, RoleOp> make_roles(OpBuilder& builder) {
    const bool all_tma = all_by_tma();
    const int warps = static_cast<int>(launch_.getWarps()) * copies(),
              blocks = std::max<int>(1, launch_.getOccupancy());
    const bool budgets =
        target_of(launch_).register_budgets && warps % 4 == 0 && (warps + 4) * blocks > 8;
    const int helpers = all_tma && !budgets ? 1 : 4;
    // What each of the block's threads starts with is shared out again.
    const int pool = 2048 / blocks / (warps + helpers) / 8 * 8 * (warps + helpers);
    const int for_tma = is_crowded() ? 24 : warps > 8 ? 32 : 40;
    const int few = std::min(pool / (warps + helpers), all_tma ? for_tma : 88);
    const int many = std::min(240, (pool - few * helpers) / warps / 8 * 8);
    auto consumer = RoleOp::create(builder, launch_.getLoc(), "consumer", 0, warps / copies(),
                                   copies(), budgets ? many : 0);
    auto producer =
        RoleOp::create(builder, launch_.getLoc(), "producer", warps, helpers, 1, budgets ? few : 0);
    consumer.getRegion().emplaceBlock();
    producer.getRegion().emplaceBlock();
    launch_.setWarps(warps + helpers);
    explain(launch_,
            fmt::format("roles: {} of {} warps and a producer of {}",
                        turns_ ? "two consumers" : "a consumer", warps / copies(), helpers));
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

  void produce(OpBuilder& builder, Ring& ring, IRMapping& values) {
    const Position position = ring.filling.step(builder, ring.empty.getLoc());
    const Value slot = position.slot;
    await_empty(builder, ring.empty.getLoc(), ring, position);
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

  /// Waits for the stage where it is first needed. Gives its slot.
  static Value consume(Ring& ring) {
    Block* block = ring.block();
    Operation* first = nullptr;
    for (LoadOp load : ring.loads) {
      for (Operation* user : load->getUsers()) {
        Operation* here = block->findAncestorOpInBlock(*user);
        if (!first || here->isBeforeInBlock(first)) first = here;
      }
    }
    OpBuilder builder(first);
    const Location where = ring.full.getLoc();
    const Position position = ring.reading.step(builder, where);
    AwaitOp::create(builder, where, ring.full, position.slot, position.parity);
    // An operation that is about to go must not be the builder's place.
    builder.setInsertionPoint(integer(builder, where, 0).getDefiningOp());
    for (auto [load, buffer] : llvm::zip(ring.loads, ring.buffers))
      read_from_stage(builder, load, buffer, position.slot);
    return position.slot;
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
  std::optional<Turns> turns_;
  SmallVector<Ring> rings_;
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
  Pipeliner pipeliner(launch, slice, feeds, Turns::find(launch, start, feeds, slice));
  if (pipeliner.choose_stages()) pipeliner.rewrite(start);
}

}  // namespace kiln::ir
