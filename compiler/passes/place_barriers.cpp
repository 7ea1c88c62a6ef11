// Follows each role's accesses in program order, and puts a barrier before any that conflicts with
// one that no barrier has closed yet. Between roles, and for accesses of single threads, the author
// synchronises.
//
//   kiln.store %rows, %shared          kiln.store %rows, %shared
//   %columns = kiln.load %shared   =>  kiln.sync
//                                      %columns = kiln.load %shared

#include "compiler/analysis/flow.h"
#include "compiler/analysis/storage.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

/// Each access is compared with all since the last barrier, so a very long run of them gets one.
constexpr size_t most_unsynced = 128;

using OperationSet = llvm::SmallSetVector<Operation*, 8>;

struct State {
  OperationSet unsynced;  ///< Done, but only the threads that did them know.
  OperationSet unfenced;  ///< Generic accesses that the async proxy may not have seen.
  OperationSet running;   ///< Asynchronous, and not yet waited for.
  bool awaited = false;   ///< Some threads may still be waiting on an mbarrier.
  bool remote = false;    ///< Another block's memory was touched since the last cluster barrier.

  bool merge(const State& other) {
    const bool changed = (other.awaited && !awaited) || (other.remote && !remote);
    awaited |= other.awaited;
    remote |= other.remote;
    const int grown = int{unsynced.set_union(other.unsynced)} +
                      int{unfenced.set_union(other.unfenced)} +
                      int{running.set_union(other.running)};
    return changed || grown > 0;
  }
  State renamed(ValueRange, ValueRange) const { return *this; }
  void sync() {
    unsynced.clear();
    awaited = false;
  }
};

bool are_apart(const Access& a, const Access& b) {
  for (int axis = 0; axis < a.root_rank(); ++axis) {
    const std::optional<int64_t> from_a = constant_of(a.origin[axis]),
                                 from_b = constant_of(b.origin[axis]);
    if (from_a && from_b && !a.index_on(axis) && !b.index_on(axis) &&
        (*from_a + a.extent_along(axis) <= *from_b || *from_b + b.extent_along(axis) <= *from_a))
      return true;
  }
  return false;
}

Access access_of(const Touch& touch) { return Access::of(touch.op).value_or(Access(touch.window)); }

bool overlap(const Touch& a, const Touch& b) {
  if (a.root == b.root) return !a.window || !b.window || !are_apart(access_of(a), access_of(b));
  auto global_a = a.root.getDefiningOp<GlobalOp>(), global_b = b.root.getDefiningOp<GlobalOp>();
  if (global_a || global_b)
    return global_a && global_b && global_a.getResource() == global_b.getResource();
  auto x = a.root.getDefiningOp<AllocOp>(), y = b.root.getDefiningOp<AllocOp>();
  return *x.getOffset() < *y.getOffset() + Storage(y).bytes() &&
         *y.getOffset() < *x.getOffset() + Storage(x).bytes();
}

/// Whether two tensors are the same view if they are the same memory. The runtime lets an output
/// share memory with an input only as the very same view, and they are cut up the same way then.
bool are_alike(Value a, Value b) {
  auto x = a.getDefiningOp<GlobalOp>(), y = b.getDefiningOp<GlobalOp>();
  if (a == b || !x || !y) return a == b;
  auto first = x.getAddress().getDefiningOp<ArgumentOp>(),
       second = y.getAddress().getDefiningOp<ArgumentOp>();
  return first && second && first != second && a.getType() == b.getType();
}

/// The tile that an access moves, with the threads that move it. Null if no thread does.
Type moved_tile(const Touch& touch) {
  if (const std::optional<Access> access = Access::of(touch.op)) return access->data.getType();
  auto copy = dyn_cast<CopyOp>(touch.op);
  if (queue_of(touch.op) != Queue::cp_async || !touch.writes) return {};
  return copy.getSource().getType().getTile().cloneWithEncoding(cp_async_layout(copy));
}

/// Whether any element that both touch is touched by one and the same thread.
bool stay_in_one_thread(const Touch& a, const Touch& b) {
  if (!a.window || !b.window || !are_alike(a.root, b.root)) return false;
  const Type tile = moved_tile(a);
  const Access x = access_of(a), y = access_of(b);
  if (!tile || tile != moved_tile(b) || x.axes != y.axes || !x.indices.empty() ||
      !y.indices.empty())
    return false;
  const bool replicated = x.shape.empty() || Distribution(tile).has_replicas();
  if (replicated && !(a.writes && b.writes)) return false;
  // ldmatrix and stmatrix have lanes reach for each other's elements.
  if (!x.global && !x.shape.empty())
    for (const Access& access : {x, y})
      if (plan_shared_access(access, Distribution(tile), Storage(access.alloc), true).kind !=
          SharedPlan::Kind::vector)
        return false;
  return llvm::all_of(llvm::zip(x.axes, x.shape), [&](auto entry) {
    auto [axis, extent] = entry;
    return extent == 1 || (axis >= 0 && is_multiple_of(x.origin[axis], extent) &&
                           is_multiple_of(y.origin[axis], extent));
  });
}

/// Whether nothing can tell in which order two atomics happened. Sums of floats round differently.
bool commute(const Touch& a, const Touch& b) {
  auto x = dyn_cast<AtomicOp>(a.op), y = dyn_cast<AtomicOp>(b.op);
  return x && y && a.window && b.window && x.getUpdate() == y.getUpdate() &&
         x.getUpdate() >= Update::add && x.getUpdate() < Update::exchange && x->use_empty() &&
         y->use_empty() && isa<IntegerType>(access_of(a).element) &&
         access_of(a).element == access_of(b).element;
}

bool conflict(const Touch& a, const Touch& b) {
  return (a.writes || b.writes) && !a.per_thread && !b.per_thread && !commute(a, b) &&
         overlap(a, b);
}

class BarrierPlacer {
 public:
  explicit BarrierPlacer(LaunchOp launch) {
    launch.walk([&](Operation* op) {
      for (const Touch& touch : touches_of(op))
        if (touch.async_proxy) async_touches_.push_back(touch);
      if (auto copy = dyn_cast<CopyOp>(op);
          copy && copy.getEngine() == Engine::cp_async && copy.getBarriers())
        signalled_copies_.push_back(copy);
    });
    for (RoleOp role : collect<RoleOp>(launch))
      if (is_single_threaded(role) && launch.getCluster() == 1)
        role.walk([&](CopyOp copy) { refills_.insert(copy); });
  }

  void visit(Block& block, State& state) {
    for (Operation* op = block.empty() ? nullptr : &block.front(); op; op = op->getNextNode())
      op = visit(op, state);
  }

  /// Each fence follows the copy's wait, so that it holds up no other copy into the same stage.
  void fence_refills() const {
    for (Operation* copy : unfenced_refills_) {
      Operation* place = copy;
      while (place->getPrevNode() && !holds<AwaitOp>(*place->getPrevNode()))
        place = place->getPrevNode();
      if (!isa<FenceOp>(place)) IrBuilder(place).emit<FenceOp>(false);
    }
  }

 private:
  /// Returns the last operation that it dealt with.
  Operation* visit(Operation* op, State& state) {
    if (auto role = dyn_cast<RoleOp>(op)) return visit_roles(role, state);
    if (auto branch = dyn_cast<RegionBranchOpInterface>(op)) {
      // A fence that an arrival in a loop needs for earlier accesses runs once, before the loop.
      if (isa<LoopLikeOpInterface>(op) &&
          llvm::any_of(collect<ArriveOp>(op), [](ArriveOp inner) { return !inner.getPerThread(); }))
        fence_before(op, async_touches_, state);
      follow_paths(branch, state, [&](Block& block, State& inside) { visit(block, inside); });
    } else if (auto sync = dyn_cast<SyncOp>(op)) {
      state.sync();
      state.remote &= !sync.getCluster();
    } else if (auto fence = dyn_cast<FenceOp>(op)) {
      state.unfenced.remove_if(
          [&](Operation* earlier) { return fence.getGlobal() || !writes_global(earlier); });
    } else if (auto wait = dyn_cast<WaitGroupOp>(op)) {
      finish(wait, state);
    } else if (auto await = dyn_cast<AwaitOp>(op)) {
      state.awaited = true;
      for (CopyOp copy : signalled_copies_)
        if (copy.getBarriers() == await.getBarriers()) state.unfenced.insert(copy);
    } else if (auto arrive = dyn_cast<ArriveOp>(op)) {
      if (!arrive.getPerThread()) fence_before(op, async_touches_, state);
      if (arrive.getOnce() && (state.awaited || !state.unsynced.empty())) sync_before(op, state);
    } else {
      visit_access(op, state);
    }
    state.remote |= reaches_other_blocks(op) && llvm::none_of(op->getOperands(), [](Value operand) {
                      return operand.getDefiningOp<BarriersOp>() &&
                             operand.getDefiningOp()->hasAttr(drained_attribute);
                    });
    return op;
  }

  Operation* visit_roles(RoleOp first, State& state) {
    fence_before(first, async_touches_, state);
    if (!state.unsynced.empty()) sync_before(first, state);
    for (RoleOp role : roles_beside(first)) {
      State own;
      single_threaded_ = is_single_threaded(role);
      visit(*role.getBody(), own);
      single_threaded_ = false;
      state.merge(own);
    }
    return roles_beside(first).back();
  }

  void visit_access(Operation* op, State& state) {
    const SmallVector<Touch, 2> touches = touches_of(op);
    if (touches.empty() || op->hasAttr("per_thread")) return;
    auto copy = dyn_cast<CopyOp>(op);
    auto atomic = dyn_cast<AtomicOp>(op);
    const Ordering ordering = atomic ? atomic.getOrdering() : Ordering::relaxed;
    const bool releases = ordering == Ordering::release || ordering == Ordering::acq_rel;

    if (touches.front().async_proxy) fence_before(op, touches, state);
    // The thread that starts a copy must not get a phase ahead of those still waiting to.
    const bool could_lap =
        copy && copy.getBarriers() && copy.getEngine() == Engine::tma && state.awaited;
    const bool needs_sync =
        could_lap || state.unsynced.size() > most_unsynced ||
        llvm::any_of(state.unsynced, [&](Operation* earlier) {
          return releases || any_pair(earlier, touches, [](const Touch& a, const Touch& b) {
                   return !stay_in_one_thread(a, b);
                 });
        });
    if (needs_sync) sync_before(op, state);

    if (copy || isa<MmaOp, TmemMmaOp>(op)) {
      if (!copy || !copy.getBarriers()) state.running.insert(op);
      return;
    }
    // An operation with scratch has a barrier of its own between its writes and its reads.
    const bool has_scratch = llvm::any_of(touches, [](const Touch& t) { return !t.window; });
    if (has_scratch) state.sync();
    state.unsynced.insert(op);
    state.unfenced.insert(op);
    if ((ordering == Ordering::acquire || ordering == Ordering::acq_rel) && !has_scratch &&
        !isa_and_nonnull<SyncOp>(op->getNextNode()))
      IrBuilder::after(op).emit<SyncOp>();
  }

  /// A wait tells only the waiting threads that an access is over.
  static void finish(WaitGroupOp wait, State& state) {
    state.running.remove_if([&](Operation* op) {
      const Queue queue = queue_of(op).value_or(Queue::mma);
      if (queue != std::min(wait.getQueue(), Queue::bulk)) return false;
      // A lone warpgroup's wait covers the whole of its product.
      if (queue != Queue::mma || Team(op).warps > 4) state.unsynced.insert(op);
      if (queue == Queue::cp_async) state.unfenced.insert(op);
      return wait.getPending() == 0 && wait.getQueue() != Queue::bulk_read;
    });
  }

  static bool writes_global(Operation* op) {
    return llvm::any_of(touches_of(op), [](const Touch& t) {
      return t.writes && t.root.getDefiningOp<GlobalOp>();
    });
  }

  static bool any_pair(Operation* earlier, ArrayRef<Touch> touches,
                       function_ref<bool(const Touch&, const Touch&)> matters) {
    for (const Touch& before : touches_of(earlier))
      for (const Touch& now : touches)
        if (conflict(before, now) && matters(before, now)) return true;
    return false;
  }

  void fence_before(Operation* op, ArrayRef<Touch> async_touches, State& state) {
    bool needed = false, global = false;
    for (Operation* earlier : state.unfenced) {
      any_pair(earlier, async_touches, [&](const Touch& before, const Touch& later) {
        if (refills_.contains(later.op) && isa<LoadOp>(earlier) &&
            before.root.getDefiningOp<AllocOp>() && later.op != op && !isa<RoleOp>(op)) {
          unfenced_refills_.insert(later.op);
          return false;
        }
        needed = true;
        global |= static_cast<bool>(before.root.getDefiningOp<GlobalOp>());
        return false;
      });
    }
    if (!needed) return;
    OpBuilder builder(op);
    if (isa_and_nonnull<SyncOp>(op->getPrevNode())) builder.setInsertionPoint(op->getPrevNode());
    visit(FenceOp::create(builder, op->getLoc(), global), state);
  }

  void sync_before(Operation* op, State& state) const {
    if (!single_threaded_) IrBuilder(op).emit<SyncOp>();
    state.sync();
  }

  SmallVector<Touch> async_touches_;
  SmallVector<CopyOp> signalled_copies_;
  // The fence between a load and the copy that overwrites it may lie anywhere between them. A lone
  // producer has time for it after its wait, and the consumer has none before its release.
  OperationSet refills_, unfenced_refills_;
  bool single_threaded_ = false;
};

}  // namespace

void place_barriers(LaunchOp launch) {
  State state;
  Block& body = *launch.getBody();
  BarrierPlacer placer(launch);
  placer.visit(body, state);
  placer.fence_refills();
  if (launch.getCluster() == 1 || !collect<ClusterStartedOp>(launch).empty()) return;

  // No block may touch another before that one starts, or after it exits.
  OpBuilder builder = OpBuilder::atBlockEnd(&body);
  if (state.remote) SyncOp::create(builder, launch.getLoc(), true);
  Operation* first = nullptr;
  launch.walk<WalkOrder::PreOrder>([&](Operation* op) {
    auto sync = dyn_cast<SyncOp>(op);
    auto ptx = dyn_cast<PtxOp>(op);
    if (!first && (reaches_other_blocks(op) || (sync && sync.getCluster()) ||
                   (ptx && ptx.getEffect() == PtxEffect::cluster)))
      first = body.findAncestorOpInBlock(*op);
  });
  if (!first) return;
  if (auto role = dyn_cast<RoleOp>(first)) first = roles_beside(role).front();
  builder.setInsertionPoint(first);
  ClusterStartedOp::create(builder, launch.getLoc());
}

}  // namespace kiln::ir
