// Gives each chain of pending products a matrix in tensor memory. Other tiles are stored where they
// enter a chain, and each `wait` loads. What still flows through the chain's values is never read.
//
//   %p = kiln.mma async %a, %b, %acc     =>     kiln.tmem_mma %a, %b to %tmem; kiln.tmem_commit
//   %c = kiln.wait %p                           kiln.await ...; %c = kiln.tmem_load %tmem

#include <numeric>

#include "compiler/analysis/access.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/ir/tensor_memory.h"
#include "compiler/passes/chains.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/carried.h"
#include "compiler/schedule/schedule.h"

namespace kiln::ir {

namespace {

bool is_stored_by_threads(Value operand) {
  return is_tile(operand) ||
         llvm::any_of(touches_on(Access(operand).alloc),
                      [](const Touch& touch) { return touch.writes && !touch.async_proxy; });
}

/// Makes a team's products into groups that end in order, as wgmma's do. Each is a stage of a
/// pipeline, which the product fills and every thread then takes.
class Groups {
 public:
  static constexpr int ring = 8;

  explicit Groups(Block& body) : body_(body) {
    IrBuilder at(OpBuilder::atBlockBegin(&body), body.getParentOp()->getLoc());
    pipeline_ = at.emit<PipelineOp>(ring, Sharing::all);
  }

  /// Runs `start` as the next group. Of a pair, block 0 does so once both blocks have got here.
  void commit(IrBuilder& at, MmaOp product, function_ref<void()> start) {
    const bool is_pair = product.getPair();
    // The order across blocks is slow, and what TMA has written needs none.
    const auto scope = [&](Operation* op) {
      if (is_stored_by_threads(product.getA()) || is_stored_by_threads(product.getB()) ||
          product.getGroup() > 0)
        op->setAttr(publishes_attribute, at.getUnitAttr());
    };
    auto group = at.emit<AcquireOp>(pipeline_, Side::producer);
    Value index;
    if (is_pair) {
      const Team team(group);
      if (!both_ready_)
        both_ready_ = IrBuilder(&group->getParentOfType<LaunchOp>().getBody()->front())
                          .emit<BarriersOp>("both ready", ring * team.copies, 2, IntegerAttr());
      index = at.add(group.getSlot(), at.mul(copy_of_role(at, team), ring));
      scope(at.emit<ArriveOp>(both_ready_, index, at.i32(0), false, true));
    }
    at.when(is_pair ? at.equal(at.emit<IdOp>(Id::cluster_rank), 0) : Value(), [&] {
      if (is_pair) scope(at.emit<AwaitOp>(both_ready_, index, group.getParity()));
      start();
      at.emit<CommitOp>(pipeline_, group.getSlot(), Signal::mma);
    });
    running_.write(at, at.add(running_.read(at, at.getI32Type()).front(), 1));
  }

  void wait(IrBuilder at, int pending) {
    const Value count = running_.read(at, at.getI32Type()).front(), left = at.i32(pending);
    IrBuilder inside(at.emit<scf::ForOp>(left, count, at.i32(1)).getBody()->getTerminator());
    const Value slot = inside.emit<AcquireOp>(pipeline_, Side::consumer).getSlot();
    inside.emit<ReleaseOp>(pipeline_, slot, Signal::warps);
    running_.write(at, at.make<arith::MinSIOp>(count, left));
  }

  void finish() {
    wait({OpBuilder::atBlockEnd(&body_), pipeline_.getLoc()}, 0);
    running_.resolve(body_, IrBuilder(OpBuilder::atBlockBegin(&body_), pipeline_.getLoc()).i32(0));
  }

 private:
  Block& body_;
  Value pipeline_, both_ready_;
  Carried running_;  // How many groups no wait has passed yet.
};

class AccumulatorPlacer {
 public:
  AccumulatorPlacer(LaunchOp launch, ArrayRef<MmaOp> products)
      : team_(products.front()),
        body_(team_.role ? *team_.role.getBody() : *launch.getBody()),
        groups_(body_),
        products_(products) {}

  void run(bool has_room) {
    if (has_room) join_chains(body_, products_);
    const Liveness liveness(body_.getParentOp());
    SmallVector<Chain> forked = find_chains(body_, products_);
    llvm::erase_if(forked, [&](const Chain& chain) { return chain.is_single(liveness); });
    for (const Chain& chain : forked) keep_in_registers(chain);
    for (MmaOp product : products_)
      if (is_tile(product.getA())) store_operand(product);
    for (const Chain& chain : find_chains(body_, products_)) place(chain);
    for (WaitGroupOp wait : collect<WaitGroupOp>(body_.getParentOp()))
      if (wait.getQueue() == Queue::mma && Team(wait).role == team_.role)
        groups_.wait(IrBuilder(wait), static_cast<int>(wait.getPending()));
    groups_.finish();
    if (!scales_.empty())
      scale_slot_.resolve(
          body_, IrBuilder(OpBuilder::atBlockBegin(&body_), body_.front().getLoc()).i32(0));
  }

 private:
  /// Waits for each product at once, which makes it a chain by itself.
  static void keep_in_registers(const Chain& chain) {
    for (MmaOp product : chain.products) {
      explain(product, "waited for at once: another value of its accumulator is still needed");
      IrBuilder at = IrBuilder::after(product);
      at.emit<WaitGroupOp>(Queue::mma, 0);
      auto wait = at.emit<WaitOp>(product.getResult(), true);
      product.getResult().replaceAllUsesExcept(wait, wait);
    }
  }

  /// Its place tells the allocator when its life begins.
  static TmemAllocOp new_matrix(const Chain& chain) {
    SmallVector<Operation*> users;
    for (OpOperand* entry : chain.entries) users.push_back(entry->getOwner());
    for (const Value value : chain.values) llvm::append_range(users, value.getUsers());
    Operation* first = users.front();
    for (Operation* user : users)
      while (!first->getBlock()->findAncestorOpInBlock(*user)) first = first->getParentOp();
    first = span_in(*first->getBlock(), users).first;
    IrBuilder at(OpBuilder(first), chain.products.front()->getLoc());
    const ArrayRef<int64_t> shape = shape_of(chain.values.front());
    return at.emit<TmemAllocOp>("accumulator", shape[0], shape[1],
                                MmaOp(chain.products.front()).getPair(), true, IntegerAttr());
  }

  void store(Operation* before, Value tile, Value tmem) {
    IrBuilder at(before);
    // A product, or another warp that shares these lanes, may still be reading what was here.
    groups_.wait(at, 0);
    if (team_.warps > 4) at.emit<SyncOp>();
    at.emit<TmemStoreOp>(tile, tmem, at.i32(0), layout_of(tile));
  }

  /// First operands that are in registers take turns in one place for each shape.
  void store_operand(MmaOp product) {
    const Value a = product.getA();
    const int64_t rows = shape_of(a)[0],
                  columns = shape_of(a)[1] * bytes_of(getElementTypeOrSelf(a)) / 4;
    Value& tmem = operands_[{rows, columns}];
    IrBuilder at(OpBuilder::atBlockBegin(&body_), product.getLoc());
    if (!tmem) tmem = at.emit<TmemAllocOp>("operand", rows, columns, false, false, IntegerAttr());
    // The store waits for all products, so it goes before those that it need not follow.
    Operation* place = product;
    for (Operation* op = product->getPrevNode(); op && op != a.getDefiningOp();
         op = op->getPrevNode()) {
      if (llvm::any_of(collect<MmaOp>(op), [](MmaOp other) { return is_tile(other.getA()); }))
        break;
      if (isa<MmaOp>(op)) place = op;
    }
    store(place, a, tmem);
    operand_of_[product] = tmem;
  }

  /// Scales take turns in two slots, so that the last product can still be running. Gives their
  /// matrices and their first column.
  std::pair<SmallVector<Value>, Value> store_scales(IrBuilder& at, MmaOp product) {
    if (product.getScales().empty()) return {{}, at.i32(0)};
    const int64_t width =
        std::max(shape_of(product.getScales()[0])[1], shape_of(product.getScales()[1])[1]);
    SmallVector<Value>& matrices = scales_[width];
    IrBuilder start(OpBuilder::atBlockBegin(&body_), product.getLoc());
    while (matrices.size() < 2)
      matrices.push_back(
          start.emit<TmemAllocOp>("scales", 128, 2 * width, false, false, IntegerAttr()));
    const Value slot = scale_slot_.read(at, at.getI32Type()).front(), column = at.mul(slot, width);
    scale_slot_.write(at, at.sub(at.i32(1), slot));
    groups_.wait(at, 1);
    for (auto [tile, matrix] : llvm::zip(product.getScales(), matrices))
      at.emit<TmemStoreOp>(tile, matrix, column, layout_of(tile));
    return {matrices, column};
  }

  /// Only warps that have a factor other than 1 load their rows, a band of columns at a time.
  static void scale_rows(arith::MulFOp op, Value tmem) {
    IrBuilder at(op);
    const Value factors = op.getRhs().getDefiningOp()->getOperand(0);
    const Value one = at.emit<arith::ConstantOp>(at.getF32FloatAttr(1));
    const Value differ = at.emit<arith::CmpFOp>(arith::CmpFPredicate::UNE, factors,
                                                at.emit<SplatOp>(factors.getType(), one));
    const int64_t columns = shape_of(op)[1];
    const int64_t width =
        Distribution(op.getType()).last_first(1) < 8 ? std::gcd<int64_t>(columns, 32) : columns;
    const Type band = cast<RankedTensorType>(op.getType()).clone({shape_of(op)[0], width});
    at.when(at.emit<AnyNearbyOp>(differ), [&] {
      const Value spread = at.emit<BroadcastOp>(band, factors);
      for (int64_t first = 0; first < columns; first += width) {
        const Value part = at.emit<TmemLoadOp>(band, tmem, at.i32(first), layout_of(op));
        at.emit<TmemStoreOp>(at.emit<arith::MulFOp>(part, spread), tmem, at.i32(first),
                             layout_of(op));
      }
    });
    op.replaceAllUsesWith(op.getLhs());
    op.erase();
  }

  /// A result that is only read in slices of columns is loaded so, each slice where it is needed.
  static void load(WaitOp wait, Value tmem) {
    const SmallVector<Operation*> users(wait->getUsers());
    const auto is_slice = [](Operation* op) {
      auto slice = dyn_cast<ExtractOp>(op);
      return slice && slice.getAxis() == 1 && slice.getBegin() % 8 == 0 &&
             shape_of(slice)[1] % 8 == 0;
    };
    const Operation* last = span_in(*wait->getBlock(), users).second;
    bool in_slices = last && llvm::all_of(users, is_slice);
    for (Operation* op = wait; in_slices && op != last;)
      in_slices = !holds<MmaOp, TmemMmaOp, TmemStoreOp>(*(op = op->getNextNode()));
    for (Operation* op : in_slices ? users : SmallVector<Operation*>{wait}) {
      IrBuilder at(op);
      const Value tile = op->getResult(0);
      const Value column =
          at.i32(in_slices ? static_cast<int64_t>(cast<ExtractOp>(op).getBegin()) : 0);
      op->replaceAllUsesWith(at.emit<TmemLoadOp>(tile.getType(), tmem, column, layout_of(tile)));
      op->erase();
    }
    if (in_slices) wait.erase();
  }

  void place(const Chain& chain) {
    const Value tmem = new_matrix(chain);
    for (OpOperand* entry : chain.entries) {
      auto product = dyn_cast<MmaOp>(entry->getOwner());
      if (!product || !product.getKeep() || constant_of(product.getKeep()) != 0)
        store(entry->getOwner(), entry->get(), tmem);
    }
    for (const Value value : chain.values) {
      for (Operation* user : llvm::make_early_inc_range(value.getUsers()))
        if (auto wait = dyn_cast<WaitOp>(user)) load(wait, tmem);
    }
    for (arith::MulFOp scaling : chain.scalings) scale_rows(scaling, tmem);
    for (MmaOp product : chain.products) {
      const Value a = is_tile(product.getA()) ? operand_of_.at(product) : product.getA();
      IrBuilder at(product);
      const Value zero = at.i32(0), keep = product.getKeep() ? product.getKeep() : at.flag(true);
      const auto [scales, column] = store_scales(at, product);
      const StringRef type = scales.empty() ? product.getDtype() : product.getElement();
      // One thread starts it, once all are done with its accumulator and its barrier's last phase.
      groups_.wait(at, Groups::ring - 1);
      at.emit<SyncOp>();
      groups_.commit(at, product, [&] {
        at.emit<TmemMmaOp>(a, product.getB(), tmem, zero, column, keep, scales, type, type,
                           product.getScaleType(), product.getGroup());
      });
      product.getResult().replaceAllUsesWith(product.getAccumulator());
      product.erase();
    }
  }

  Team team_;
  Block& body_;
  Groups groups_;
  ArrayRef<MmaOp> products_;
  DenseMap<std::pair<int64_t, int64_t>, Value> operands_;
  DenseMap<Operation*, Value> operand_of_;
  DenseMap<int64_t, SmallVector<Value>> scales_;  // By the columns of a slot.
  Carried scale_slot_;
};

}  // namespace

void place_accumulators(LaunchOp launch) {
  llvm::MapVector<Operation*, SmallVector<MmaOp>> by_role;
  for (MmaOp product : collect<MmaOp>(launch))
    if (product.getAsync() && accumulates_in_tmem(Product(product).atom))
      by_role[Team(product).role].push_back(product);
  // A schedule has a lag only if all fit, and the copies of products that it makes share columns.
  const bool has_room = fit_in_tensor_memory(launch) || Schedule::of(launch).deepest_lag() > 0;
  for (const auto& [role, products] : by_role) AccumulatorPlacer(launch, products).run(has_room);
  lower_pipelines(launch);
}

}  // namespace kiln::ir
