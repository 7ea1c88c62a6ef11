// Makes a launch persistent: as many blocks as fit on the device loop over the author's grid. A
// producer then loads the next tile's operands while the consumer stores the last one's result.
//
//   kiln.launch[%x, %y, %z] {          kiln.launch[min(resident blocks, %x * %y * %z), 1, 1] {
//     %i = kiln.id block_x       =>      scf.for %number = block to %x * %y * %z step blocks {
//     ... }                                %i = <x of tile %number>
//                                          ... } }
//
// Blocks that differ in their work draw their tiles from a counter instead.

#include "compiler/schedule/persist.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/marks.h"
#include "compiler/ir/math.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/cta_pairs.h"
#include "compiler/schedule/tile_order.h"
#include "runtime/plan.h"

namespace kiln::ir {

namespace {

constexpr int band_rows = 16;
constexpr int64_t most_blocks = int64_t{1} << 30;

bool depends_on(const Slice& slice, LaunchOp launch, int axis) {
  return llvm::any_of(collect<IdOp>(launch),
                      [&](IdOp id) { return grid_axis_of(id) == axis && slice.contains(id); });
}

bool asks_about_device(ValueRange values) {
  llvm::SetVector<Value> needed(values.begin(), values.end());
  for (size_t next = 0; next < needed.size(); ++next) {
    Operation* op = needed[next].getDefiningOp();
    if (isa<QueryOp>(op)) return true;
    needed.insert_range(op->getOperands());
  }
  return false;
}

/// Whether it could tell which block runs it, or wait for another block.
bool knows_its_block(Operation* op) {
  if (auto id = dyn_cast<IdOp>(op)) return id.getId() == Id::cluster_rank;
  if (auto ptx = dyn_cast<PtxOp>(op)) return ptx.getEffect() != PtxEffect::thread;
  if (auto atomic = dyn_cast<AtomicOp>(op))
    return !op->use_empty() || atomic.getOrdering() != Ordering::relaxed;
  return isa<AllocOp, PrintOp, GridControlOp, TryCancelOp>(op) ||
         op->hasAttr(reads_place_attribute);
}

void write_only_if(Block& work, Value condition) {
  work.walk([&](Operation* op) {
    if (isa<StoreOp, AtomicOp>(op))
      op->moveBefore(IrBuilder(op).emit<scf::IfOp>(condition).thenYield());
  });
}

}  // namespace

int workspaces_left(LaunchOp launch) {
  return kiln::detail::max_workspaces -
         static_cast<int>(collect<WorkspaceOp>(launch->getParentOp()).size());
}

Blocks::Blocks(LaunchOp launch, ArrayRef<Feed> feeds) : launch_(launch), host_(launch) {
  std::array<int64_t, 2> bytes{};
  for (const Feed& feed : feeds) {
    Slice control(launch);
    control.add(feed.block()->getParentOp(), {});
    for (int axis = 0; axis < 3; ++axis) uneven_ |= depends_on(control, launch, axis);
    for (LoadOp load : feed.is_innermost(feeds) ? ArrayRef(feed.loads) : ArrayRef<LoadOp>()) {
      Slice operands(launch);
      operands.add(load);
      for (const int axis : {0, 1}) {
        if (constant_of(launch.getGrid()[axis]) == 1 || depends_on(operands, launch, axis))
          continue;
        alike_[axis].push_back(load);
        bytes[axis] += words_in(load);
      }
    }
  }
  axis_ = bytes[1] > bytes[0] ? 1 : 0;
  if (uneven_ || !can_repeat_tile()) return;
  for (const int axis : {0, 1})
    if (can_pair_products(launch, [&](LoadOp op) { return llvm::is_contained(alike_[axis], op); }))
      axis_ = axis, pairs_products_ = true;
}

std::string Blocks::obstacle_to_moving() const {
  if (launch_.getCluster() > 1 || launch_.getOccupancy() > 1 || launch_.getCooperative() ||
      launch_.getDependent() || launch_.getBesidePrevious() || asks_about_device(launch_.getGrid()))
    return "the author has placed the blocks";
  for (Operation* op : collect<Operation*>(launch_))
    if (knows_its_block(op) || op->hasAttr(independent_attribute))
      return "what " + describe(op->getLoc()) + " does needs a block of its own";
  return "";
}

std::string Blocks::obstacle_to_persisting() const {
  if (std::string why = obstacle_to_moving(); !why.empty()) return why;
  if (llvm::all_of(launch_.getGrid(), [](Value extent) { return constant_of(extent) == 1; }))
    return "there is only one block";
  if (uneven_ && workspaces_left(launch_) < 1) return "there is no workspace left for a counter";
  return "";
}

bool Blocks::can_pair() const {
  const Target& target = target_of(launch_);
  return !uneven_ && !alike_[axis_].empty() && (target.wgmma || target.tensor_memory);
}

bool Blocks::can_repeat_tile() const {
  return llvm::all_of(collect<LoadOp>(launch_), loads_constant);
}

/// The place of a tile in the author's grid. Tiles with consecutive numbers differ along `axis_`.
std::array<Value, 3> Blocks::locate(Index number) const {
  const bool in_bands = !alike_[0].empty() && !alike_[1].empty();
  const int along = uneven_ ? 1 : axis_, across = 1 - along;
  const Index rows = uneven_ ? grid_[1] * grid_[2] : grid_[along], columns = grid_[across];
  const Index height = uneven_    ? kiln::detail::height_to_even_out(resident_, columns)
                       : in_bands ? minimum(band_rows, rows)
                                  : rows;
  // Counting from the end leaves a whole band for last.
  if (uneven_) number = count_ - 1 - number;
  const Index per_slice = rows * columns, slice = number / per_slice;
  const auto tile = kiln::detail::find_in_bands(number - slice * per_slice, rows, columns, height);
  if (uneven_) {
    const Index x = columns - 1 - tile.column, z = tile.row / grid_[1];
    return {x, tile.row - z * grid_[1], z};
  }
  std::array<Value, 3> place{tile.row, tile.row, slice};
  place[across] = tile.column_back_and_forth(columns);
  return place;
}

/// The number of a tile that no block has started with. A grid that fits needs no counter.
Index Blocks::draw(IrBuilder& at) {
  const Type word = at.getI32Type();
  const Index is_needed = resident_ < count_;
  const Value address =
      host_.emit<WorkspaceOp>(at.getI64Type(), host_.wide(where(is_needed, 4, 0)), true);
  const Value counter = at.emit<GlobalOp>(at.getType<MemoryType>(word, 0), address, ValueRange(),
                                          ValueRange(), counter_resource);
  const Value drawn = at.when(is_needed, at.i32(0), [&]() -> Registers {
    return {at.emit<AtomicOp>(word, new_window(at, counter, {}, {}, {}), ValueRange(), Value(),
                              at.i32(1), Value(), Update::add, Ordering::relaxed, Reach::gpu)};
  })[0];
  return Index(at, drawn) + resident_;
}

SharedLoads Blocks::persist(bool pairs, bool fills_device) {
  const int cluster = pairs ? 2 : 1;
  const Type word = host_.getI32Type(), wide = host_.getI64Type();
  // Paired products need both blocks, and so does a cluster that shares out its sums. An odd extent
  // then gets one more, which repeats the last.
  const bool pads = pairs && (pairs_products_ || fills_device);
  SmallVector<Value> extents = launch_.getGrid();
  const Index last = Index(host_, host_.resize(extents[axis_], word)) - 1;
  if (pads) extents[axis_] = (Index(host_, host_.wide(extents[axis_])) + 1) & -2;
  Index total(host_, host_.constant(wide, 1));
  for (auto [extent, own] : llvm::zip(extents, grid_)) {
    total = total * maximum(Index(host_, host_.wide(extent)), 0);
    own = Index(host_, host_.resize(extent, word));
  }
  host_.emit<RequireOp>(total <= most_blocks, "launch: a grid of products has at most 2^30 blocks");
  count_ = Index(host_, host_.resize(total, word));
  const auto earlier = llvm::count_if(*launch_->getBlock(), [&](Operation& op) {
    return isa<LaunchOp>(op) && op.isBeforeInBlock(launch_);
  });
  resident_ = Index(host_, host_.emit<QueryOp>(word, Query::resident_blocks, earlier));
  const Value blocks =
      fills_device ? resident_ : minimum(resident_, (count_ + (cluster - 1)) & -cluster);
  launch_.getGridMutable().assign({blocks, host_.i32(1), host_.i32(1)});
  launch_.setCluster(cluster);

  const SmallVector<IdOp> ids = collect<IdOp>(launch_);
  Block work;
  work.getOperations().splice(work.end(), launch_.getBody()->getOperations());
  IrBuilder at(OpBuilder::atBlockEnd(launch_.getBody()), launch_.getLoc());
  const Value first = at.emit<IdOp>(Id::block_x);
  const auto known = [&](Value index) { return Index(at, index).assumed_non_negative(); };
  Block* body = nullptr;
  if (uneven_) {
    // A number is located as soon as it is drawn, which then is all the producer's work.
    const auto with_place = [&](Value number) {
      const auto [x, y, z] = locate(known(minimum(Index(at, number), count_ - 1)));
      return Registers{number, x, y, z};
    };
    const SmallVector<Type> types(4, word);
    const SmallVector<Location> lines(4, at.where);
    auto loop = at.emit<scf::WhileOp>(types, with_place(first));
    const ValueRange tile = at.createBlock(&loop.getBefore(), {}, types, lines)->getArguments();
    at.emit<scf::ConditionOp>(Index(at, tile[0]) < count_, tile);
    body = at.createBlock(&loop.getAfter(), {}, types, lines);
    at.emit<scf::YieldOp>(with_place(draw(at)));
  } else {
    auto loop = at.emit<scf::ForOp>(first, count_, blocks);
    for (const StringRef promise : {independent_attribute, unordered_attribute})
      loop->setAttr(promise, at.getUnitAttr());
    body = loop.getBody();
  }
  at.setInsertionPointToStart(body);
  std::array<Value, 3> place;
  if (uneven_)
    llvm::copy(body->getArguments().drop_front(), place.begin());
  else
    place = locate(known(body->getArgument(0)));
  if (pads) {
    write_only_if(work, Index(at, place[axis_]) <= last);
    place[axis_] = minimum(Index(at, place[axis_]), last);
  }
  for (Value& index : place) index = known(index);
  body->getOperations().splice(at.getInsertionPoint(), work.getOperations());
  for (IdOp id : ids)
    if (grid_axis_of(id) >= 0) id.replaceAllUsesWith(place[grid_axis_of(id)]);
  explain(launch_, fmt::format("persistent: {} {}", pairs ? "pairs of blocks" : "blocks",
                               uneven_ ? "draw their tiles from a counter" : "loop over the grid"));
  if (pairs && pairs_products_) {
    pair_products(launch_, alike_[axis_]);
    return {};
  }
  // With an odd extent, the two blocks of a pair have nothing to do with each other.
  return pairs ? SharedLoads{alike_[axis_], (grid_[axis_] & 1) == 0} : SharedLoads();
}

}  // namespace kiln::ir
