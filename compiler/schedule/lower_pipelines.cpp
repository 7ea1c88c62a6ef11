// Turns each pipeline into two arrays of barriers, and each side's place in the ring into a slot
// and a parity that its loops carry. The barriers' counts follow from the code that uses the
// stages.
//
//   %p = kiln.pipeline 4 all           %full = kiln.barriers; %empty = kiln.barriers
//   scf.for {                          scf.for iter_args(%slot, %parity) {
//     %s = kiln.acquire consumer  =>     kiln.await %full[%slot], %parity
//     kiln.release %p[%s] warps          kiln.arrive %empty[%slot]
//   }                                    scf.yield <the next slot and parity> }

#include "compiler/analysis/tma.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/tensor_memory.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/carried.h"
#include "compiler/schedule/edge_rows.h"

namespace kiln::ir {

namespace {

using Position = SmallVector<Value>;  // A slot, and the parity of how often the ring went round.

/// A copy may be multicast only if a condition of the host's holds. Then it is one side of a
/// branch, and the other side has a plain twin. This gives the condition for that twin, and else
/// null.
Value multicast_condition(Operation* copy) {
  auto branch = dyn_cast<scf::IfOp>(copy->getParentOp());
  auto twin = branch ? dyn_cast<CopyOp>(branch.thenBlock()->front()) : nullptr;
  return twin && twin != copy && twin.getMulticast() && is_host_value(branch.getCondition()) &&
                 llvm::equal(twin->getOperands(), copy->getOperands()) &&
                 copy->getBlock() == branch.elseBlock()
             ? branch.getCondition()
             : Value();
}

/// How many arrivals a stage gets from the code that has acquired it.
int arrivals_after(AcquireOp acquire) {
  int count = 0;
  for (Operation* user : acquire.getSlot().getUsers()) {
    if (!llvm::is_contained(user->getOperands(), acquire.getPipeline())) continue;
    const auto size = [&](Signal signal) { return signal == Signal::warps ? Team(user).warps : 1; };
    if (isa<CopyOp>(user) && !multicast_condition(user)) ++count;
    if (auto commit = dyn_cast<CommitOp>(user)) count += size(commit.getSignal());
    // Of several releases, in different branches, only one runs.
    if (auto release = dyn_cast<ReleaseOp>(user)) count = size(release.getSignal());
  }
  return count;
}

/// The side whose place in the ring an operation uses.
std::optional<Side> side_of(Operation* op) {
  if (auto acquire = dyn_cast<AcquireOp>(op)) return acquire.getSide();
  return isa<SkipOp>(op) ? std::optional(Side::consumer) : std::nullopt;
}

class BarrierRing {
 public:
  BarrierRing(LaunchOp launch, PipelineOp pipeline)
      : launch_(launch),
        pipeline_(pipeline),
        at_(pipeline),
        stages_(static_cast<int>(pipeline.getStages())),
        blocks_(static_cast<int>(launch.getCluster())),
        takes_turns_(pipeline.getSharing() == Sharing::ping_pong),
        rings_(takes_turns_ ? 1 : Team(pipeline).copies) {
    launch.walk<WalkOrder::PreOrder>([&](Operation* op) {
      if (!llvm::is_contained(op->getOperands(), pipeline.getResult())) return;
      users_.push_back(op);
      auto copy = dyn_cast<CopyOp>(op);
      auto acquire = dyn_cast<AcquireOp>(op);
      auto commit = dyn_cast<CommitOp>(op);
      // Blocks keep in step only by waiting for each other's boxes, so some tile must be cut.
      multicast_ |= copy && copy.getMulticast() && can_multicast(launch) &&
                    cuts_evenly(Access::source_of(copy), blocks_);
      if (copy && !shares_) shares_ = multicast_condition(op);
      waits_ahead_ |= acquire && acquire.getAhead();
      if (copy && repeats_padding(copy, launch)) padded_once_.push_back(copy);
      paired_ |= commit && commit.getSignal() == Signal::mma && uses_pairs(launch);
    });
  }

  void lower() {
    for (const Side side : {Side::producer, Side::consumer}) check_places(side);
    declare_barriers();
    drain();
    for (Operation* op : users_) lower(op);
    for (CopyOp copy : padded_once_) pad_once(copy, stages_);
    Block& block = *pipeline_->getBlock();
    at_.setInsertionPointToStart(&block);
    const Value zero = at_.i32(0);
    if (waits_ahead_) is_due_.resolve(block, at_.flag(true));
    for (Carried* position : {&filling_, &reading_}) position->resolve(block, {zero, zero});
    pipeline_.erase();
  }

 private:
  Value flipped(Value parity, Value condition) {
    return at_.make<arith::XOrIOp>(parity, at_.make<arith::ExtUIOp>(parity.getType(), condition));
  }
  Value next_slot(Value slot) {
    const Value next = at_.add(slot, 1);
    return at_.select(at_.equal(slot, stages_ - 1), at_.i32(0), next);
  }
  Carried& position_of(Side side) { return side == Side::producer ? filling_ : reading_; }
  Position read(Side side) {
    Position now = position_of(side).read(at_, {at_.getI32Type(), at_.getI32Type()});
    if (stages_ == 1) now[0] = at_.i32(0);
    return now;
  }

  Value barrier_of(Operation* op, Value slot) {
    return rings_ == 1 ? slot : at_.add(slot, at_.mul(copy_of_role(at_, Team(op)), stages_));
  }

  /// Only the threads of a role know how far it got.
  void check_places(Side side) {
    Operation* last_role = nullptr;
    for (Operation* op : users_) {
      if (side_of(op) != side) continue;
      if (op->getParentOfType<AfterOp>()) fail(op, "after: the body cannot take a stage");
      Operation* top = launch_.getBody()->findAncestorOpInBlock(*op);
      for (; last_role && last_role != top; last_role = last_role->getNextNode())
        if (!isa<RoleOp>(last_role->getNextNode()))
          fail(op, "a role has taken stages of this pipeline, so code after the roles cannot");
      if (isa<RoleOp>(top)) last_role = top;
    }
  }

  /// The arrivals of all roles in one phase. A role must make as many wherever it takes a stage.
  int count_arrivals(Side side) {
    llvm::SmallDenseMap<Operation*, AcquireOp> firsts;
    int total = 0;
    for (Operation* op : users_) {
      auto acquire = dyn_cast<AcquireOp>(op);
      if (!acquire || acquire.getSide() != side || acquire.getAhead()) continue;
      const Team team(op);
      if (takes_turns_) return team.warps;
      const int count = arrivals_after(acquire);
      if (count == 0)
        fail(
            op, "this stage is never {}",
            side == Side::producer ? "filled: copy into it, or store and then commit" : "released");
      const AcquireOp first = firsts.try_emplace(team.role, acquire).first->second;
      if (arrivals_after(first) != count)
        fail(op,
             "this stage gets {} arrivals, and the one at {} gets {}\n  make the same copies into "
             "each",
             count, describe(first->getLoc()), arrivals_after(first));
      const bool by_all = side == Side::producer || pipeline_.getSharing() == Sharing::all;
      if (first == acquire) total += count * (by_all ? team.copies / rings_ : 1);
    }
    return std::max(total, 1);
  }

  void declare_barriers() {
    if (Team(pipeline_).role) at_.setInsertionPointToStart(launch_.getBody());
    const auto declare = [&](StringRef name, int arrivals) {
      return at_.emit<BarriersOp>(name, stages_ * rings_, arrivals, IntegerAttr()).getResult();
    };
    if (takes_turns_) {
      full_ = empty_ = declare("turns", count_arrivals(Side::consumer));
      return;
    }
    // A block that fills its peers' stages too needs their releases.
    const int blocks = multicast_ || paired_ ? blocks_ : 1;
    full_ = declare("full", count_arrivals(Side::producer));
    empty_ = declare("empty", count_arrivals(Side::consumer) * blocks);
  }

  /// A block must outlive its peers' releases. Waiting for them is cheaper than a cluster barrier.
  void drain() {
    llvm::SmallSetVector<RoleOp, 2> producers;
    for (Operation* op : users_)
      if (multicast_ && side_of(op) == Side::producer && Team(op).role)
        producers.insert(Team(op).role);
    for (RoleOp role : producers) {
      at_.setInsertionPointToEnd(role.getBody());
      for (int i = 0; i < stages_; ++i)
        users_.push_back(at_.emit<AcquireOp>(pipeline_.getResult(), Side::producer));
      for (const Value barriers : {full_, empty_})
        barriers.getDefiningOp()->setAttr(drained_attribute, at_.getUnitAttr());
    }
  }

  void lower(Operation* op) {
    at_.setInsertionPoint(op);
    at_.where = op->getLoc();
    if (auto copy = dyn_cast<CopyOp>(op)) {
      if (!multicast_) copy.setMulticast(false);
      copy.getIndexMutable().assign(barrier_of(op, copy.getIndex()));
      return copy.getBarriersMutable().assign(full_);
    }
    if (auto acquire = dyn_cast<AcquireOp>(op)) {
      op->replaceAllUsesWith(takes_turns_ ? take_turn(op) : take_stage(acquire));
    } else if (auto skip = dyn_cast<SkipOp>(op)) {
      advance(Side::consumer, read(Side::consumer), skip.getCount());
    } else if (auto commit = dyn_cast<CommitOp>(op)) {
      signal(commit, full_, commit.getSlot());
    } else {
      auto release = cast<ReleaseOp>(op);
      signal(release, empty_,
             takes_turns_ ? next_slot(copy_of_role(at_, Team(op))) : Value(release.getSlot()));
    }
    op->erase();
  }

  /// A new barrier passes parity 1, which lets copy 0 begin.
  Position take_turn(Operation* op) {
    const Position now{copy_of_role(at_, Team(op)), read(Side::consumer)[1]};
    at_.emit<AwaitOp>(full_, now[0], flipped(now[1], at_.equal(now[0], 0)));
    reading_.write(at_, {at_.i32(0), flipped(now[1], at_.flag(true))});
    return now;
  }

  Position take_stage(AcquireOp op) {
    const Position now = read(op.getSide());
    const Value index = barrier_of(op, now[0]);
    const auto await = [&](Value barriers, Value parity, Value condition) {
      at_.when(condition, [&] { at_.emit<AwaitOp>(barriers, index, parity); });
    };
    if (op.getSide() == Side::producer) {
      // A new barrier passes parity 1, so the first time round nothing waits.
      const Value parity = flipped(now[1], at_.flag(true));
      await(empty_, parity, paired_ ? at_.equal(at_.emit<IdOp>(Id::cluster_rank), 0) : Value());
    } else {
      await(full_, now[1],
            waits_ahead_ && !op.getAhead() ? is_due_.read(at_, at_.getI1Type()).front() : Value());
    }
    if (op.getAhead())
      is_due_.write(at_, at_.flag(false));
    else
      advance(op.getSide(), now, {});
    return now;
  }

  /// By one stage if `count` is null.
  void advance(Side side, const Position& now, Value count) {
    Position next;
    if (!count || constant_of(count) == 1) {
      next = {next_slot(now[0]), flipped(now[1], at_.equal(now[0], stages_ - 1))};
    } else {
      const Value ahead = at_.add(now[0], count), laps = at_.div(ahead, stages_);
      next = {at_.rem(ahead, stages_), at_.make<arith::XOrIOp>(now[1], at_.bit_and(laps, 1))};
    }
    position_of(side).write(at_, next);
    if (waits_ahead_ && side == Side::consumer) is_due_.write(at_, at_.flag(true));
  }

  template <class Op>
  void signal(Op op, Value barriers, Value slot) {
    constexpr bool releases = std::same_as<Op, ReleaseOp>;
    const bool all_peers = releases && multicast_;
    const Value index = barrier_of(op, slot);
    if (all_peers && shares_) {
      auto branch = at_.emit<scf::IfOp>(shares_, true);
      at_.setInsertionPoint(branch.elseYield());
      // A block that works alone makes its peers' arrivals too.
      for (int i = 0; i < blocks_; ++i)
        at_.emit<ArriveOp>(barriers, index, Value(), false, false, false);
      at_.setInsertionPoint(branch.thenYield());
    }
    if (op.getSignal() != Signal::mma) {
      at_.emit<ArriveOp>(barriers, index, releases && paired_ ? at_.i32(0) : Value(), all_peers,
                         op.getSignal() == Signal::once, op.getPerThread());
      return;
    }
    // A pair's products read and write the stages of both its blocks, and one block starts them.
    const bool paired = uses_pairs(launch_);
    if (paired && (all_peers || blocks_ != 2))
      fail(op,
           "paired products release stages only in a cluster of 2 with no multicast\n  use "
           "barriers and arrive_after_products");
    at_.emit<TmemCommitOp>(barriers, index,
                           all_peers || paired ? at_.i32((1 << blocks_) - 1) : Value());
  }

  LaunchOp launch_;
  PipelineOp pipeline_;
  IrBuilder at_;
  int stages_, blocks_;
  bool takes_turns_;
  int rings_;
  SmallVector<Operation*> users_;  // In program order.
  SmallVector<CopyOp> padded_once_;
  bool multicast_ = false, waits_ahead_ = false;
  bool paired_ = false;  // Products that block 0 starts fill the stages of both blocks.
  Value shares_;         // Whether copies are multicast, if the host decides that.
  Value full_, empty_;
  Carried filling_, reading_;
  Carried is_due_;  // Whether the consumer has yet to wait for its next stage.
};

/// Outside loops a slot is a constant, which shows later passes that two stages are apart.
void fold_slots(LaunchOp launch) {
  launch.walk<WalkOrder::PreOrder>([](Operation* op) {
    if (!isa<arith::AddIOp, arith::CmpIOp, arith::SelectOp, arith::ExtUIOp, arith::XOrIOp>(op) ||
        !llvm::all_of(op->getOperands(), [](Value v) { return constant_of(v).has_value(); }))
      return;
    SmallVector<Value> folded;
    if (succeeded(OpBuilder(op).tryFold(op, folded)) && !folded.empty())
      op->replaceAllUsesWith(folded);
  });
}

}  // namespace

void lower_pipelines(LaunchOp launch) {
  const SmallVector<PipelineOp> pipelines = collect<PipelineOp>(launch);
  for (PipelineOp pipeline : pipelines) BarrierRing(launch, pipeline).lower();
  if (!pipelines.empty()) fold_slots(launch);
}

}  // namespace kiln::ir
