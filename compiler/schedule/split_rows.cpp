// Makes each warpgroup a consumer of its own. Then they need no barrier between them, and one can
// multiply while another does the rest.
//
//   role {warps = 8} {                        role {warps = 4, copies = 2} {
//     kiln.mma <q>, <k> : 128x64       =>       kiln.mma <q from row 64 * copy>, <k> : 64x64
//     kiln.store ... <out> }                    kiln.store ... <out from row 64 * copy> }

#include "compiler/schedule/split_rows.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/liveness.h"
#include "compiler/analysis/uses.h"

namespace kiln::ir {

namespace {

constexpr int whole = -1;

/// The axis of an operand that must be split for its operation to be split along `axis`. It may be
/// `whole`; there is none if the operation mixes the elements along `axis`.
std::optional<int> axis_of(OpOperand& use, int axis) {
  Operation* op = use.getOwner();
  const ArrayRef<int64_t> shape = shape_of(use.get());
  if (shape.empty()) return whole;
  if (isa<MmaOp>(op))
    return axis != 0 ? std::nullopt : std::optional(use.getOperandNumber() == 1 ? whole : 0);
  if (auto permute = dyn_cast<PermuteOp>(op)) return permute.getOrder()[axis];
  if (isa<ReshapeOp>(op)) {
    const ArrayRef<int64_t> result = shape_of(op->getResult(0));
    for (int own = 0; own < std::ssize(shape); ++own)
      if (shape[own] == result[axis] &&
          product(shape.take_front(own)) == product(result.take_front(axis)))
        return own;
    return std::nullopt;
  }
  const bool splits = isa<ReduceOp, ScanOp, ExtractOp, ConcatOp>(op)
                          ? op->getAttrOfType<IntegerAttr>("axis").getInt() != axis
                          : is_elementwise(op) ||
                                isa<BroadcastOp, LoadOp, StoreOp, AtomicOp, CheckOp>(op) ||
                                (isa<AnyNearbyOp>(op) && axis == 0);
  return splits ? std::optional(shape[axis] == 1 ? whole : axis) : std::nullopt;
}

/// Follows the rows of each product's result to all tiles that have them.
class Rows {
 public:
  explicit Rows(Operation* scope, const RowWrites& writes = {}) {
    for (MmaOp product : collect<MmaOp>(scope)) split_operation(product, 0);
    for (auto [op, axis] : writes) split_operation(op, axis);
    // NOLINTNEXTLINE(modernize-loop-convert): the map grows meanwhile.
    for (size_t next = 0; next < tiles.size(); ++next) {
      const auto [tile, axis] = tiles.begin()[static_cast<ptrdiff_t>(next)];
      spread(tile, axis);
    }
    for (auto [use, axis] : uses)
      if (axis == whole && tiles.contains(use->get())) mixer = use->getOwner();
  }

  /// Windows and such tiles are made again for each use, since other uses may need them whole.
  bool is_remade(Value value) { return !is_tile(value) || is_free_tile(value, free_tiles_); }

  llvm::MapVector<Value, int> tiles;
  llvm::MapVector<OpOperand*, int> uses;
  DenseMap<Operation*, int> operations;
  Operation* mixer = nullptr;  ///< One that needs rows of several shares.

 private:
  void split_tile(Value tile, int axis) {
    if (tiles.insert({tile, axis}).first->second != axis) mixer = owner_of(tile);
  }

  void check_remade(Value value, int axis) {
    if (axis == whole || !checked_.insert({value, axis}).second) return;
    Operation* op = value.getDefiningOp();
    if (auto window = dyn_cast<WindowOp>(op)) {
      if (!window.getSweeps().empty()) mixer = op;
      return;
    }
    for (OpOperand& use : op->getOpOperands()) {
      const std::optional<int> own = axis_of(use, axis);
      if (!own) mixer = op;
      check_remade(use.get(), own.value_or(whole));
    }
  }

  void split_use(OpOperand& use, int axis) {
    uses[&use] = axis;
    if (axis != whole)
      is_remade(use.get()) ? check_remade(use.get(), axis) : split_tile(use.get(), axis);
  }

  void split_operation(Operation* op, int axis) {
    const auto [entry, is_new] = operations.try_emplace(op, axis);
    if (entry->second != axis) mixer = op;
    if (!is_new) return;
    for (const Value result : llvm::make_filter_range(op->getResults(), is_tile))
      split_tile(result, axis);
    for (OpOperand& use : op->getOpOperands()) {
      const std::optional<int> own = axis_of(use, axis);
      if (!own) mixer = op;
      split_use(use, own.value_or(whole));
    }
  }

  void spread(Value tile, int axis) {
    if (!is_control(owner_of(tile))) split_operation(owner_of(tile), axis);
    for (OpOperand* source : predecessors_of(tile)) {
      split_use(*source, axis);
      for (const Value sibling : successors_of(*source)) split_tile(sibling, axis);
    }
    for (OpOperand& use : tile.getUses()) {
      Operation* user = use.getOwner();
      if (is_control(user)) {
        for (const Value successor : successors_of(use)) split_tile(successor, axis);
        continue;
      }
      const Value frame = llvm::any_of(user->getResults(), is_tile) ? user->getResult(0) : tile;
      const auto axes = llvm::seq<int>(static_cast<int>(shape_of(frame).size()));
      const auto found = llvm::find_if(axes, [&](int a) { return axis_of(use, a) == axis; });
      if (found == axes.end())
        mixer = user;
      else
        split_operation(user, *found);
    }
  }

  DenseMap<Value, bool> free_tiles_;
  DenseSet<std::pair<Value, int>> checked_;
};

/// Whether any two writes of `op` to one element are the same warpgroup's, and so stay in order.
bool keeps_to_its_rows(Operation* op, int axis) {
  const Access access = *Access::of(op);
  if (access.indices.empty() && access.axes[axis] >= 0 &&
      is_multiple_of(access.origin[access.axes[axis]], access.shape[axis]))
    return true;
  while ((op = op->getParentOfType<LoopLikeOpInterface>()))
    if (!op->hasAttr(independent_attribute)) return false;
  return true;
}

bool suits_copies(Operation* op, const Rows& rows, LaunchOp launch) {
  if (auto product = dyn_cast<MmaOp>(op))
    return !product.getAtom() && product.getScales().empty() && comes_from_memory(product.getB()) &&
           shape_of(product)[0] % (int64_t{16} * launch.getWarps()) == 0;
  if (auto id = dyn_cast<IdOp>(op)) return id.getId() > Id::warp;
  if (auto ptx = dyn_cast<PtxOp>(op)) return ptx.getEffect() == PtxEffect::thread;
  if (std::optional<Access> access = Access::of(op)) {
    if (!access->global) return false;
    if (isa<LoadOp>(op)) return access->global.getConstant();
    auto atomic = dyn_cast<AtomicOp>(op);
    return rows.operations.contains(op) && touches_on(access->global, launch).size() == 1 &&
           (!atomic || atomic.getOrdering() == Ordering::relaxed) &&
           keeps_to_its_rows(op, rows.operations.at(op));
  }
  return is_control(op) || isa<LaunchOp, CheckOp, GridControlOp>(op) ||
         (isMemoryEffectFree(op) && !isa<ArrangeOp, FragmentOp, AssembleOp>(op));
}

class RowSplitter {
 public:
  explicit RowSplitter(RoleOp role) : at_(&role.getBody()->front()), parts_(role.getWarps() / 4) {
    copy_ = at_.div(at_.emit<IdOp>(Id::warp, true), 4);
  }

  RankedTensorType part_of(Value value, int axis, Type element) const {
    Point shape(shape_of(value));
    shape[axis] /= parts_;
    return RankedTensorType::get(shape, element);
  }

  Value remade(Value value, int axis) {
    if (axis == whole) return value;
    if (const Value known = made_.lookup({value, axis})) return known;
    Operation* op = value.getDefiningOp();
    IRMapping parts;
    if (!isa<WindowOp>(op))
      for (OpOperand& use : op->getOpOperands())
        parts.map(use.get(), remade(use.get(), axis_of(use, axis).value_or(whole)));
    at_.setInsertionPointAfter(op);
    at_.where = op->getLoc();
    const Value first_row = at_.mul(copy_, shape_of(value)[axis] / parts_);
    if (isa<WindowOp>(op))
      return made_[{value, axis}] = share_of_window(at_, value, axis, parts_, copy_);
    Operation* copy = at_.clone(*op, parts);
    for (Value result : copy->getResults())
      result.setType(part_of(value, axis, getElementTypeOrSelf(result)));
    Value part = copy->getResult(cast<OpResult>(value).getResultNumber());
    if (auto iota = dyn_cast<IotaOp>(op); iota && std::cmp_equal(iota.getAxis(), axis))
      part = at_.emit<arith::AddIOp>(part, at_.emit<SplatOp>(part.getType(), first_row));
    return made_[{value, axis}] = part;
  }

 private:
  IrBuilder at_;
  int64_t parts_;
  Value copy_;
  DenseMap<std::pair<Value, int>, Value> made_;
};

}  // namespace

std::string obstacle_to_split(LaunchOp launch, ArrayRef<AtomicOp> draws) {
  if (launch.getWarps() % 4 != 0 || launch.getWarps() == 4) return "it has no two warpgroups";
  const Rows rows(launch);
  if (rows.mixer) return describe(rows.mixer->getLoc()) + " mixes the rows";
  for (Operation* op : collect<Operation*>(launch))
    if (!llvm::is_contained(draws, op) && !suits_copies(op, rows, launch))
      return "what " + describe(op->getLoc()) + " does cannot be shared out";
  return "";
}

RowWrites find_row_writes(RoleOp consumer) {
  const Rows rows(consumer);
  RowWrites writes;
  for (Operation* op : collect<Operation*>(consumer))
    if (isa<StoreOp, AtomicOp>(op) && rows.operations.contains(op))
      writes.emplace_back(op, rows.operations.at(op));
  return writes;
}

void split_rows(RoleOp consumer, const RowWrites& writes) {
  Rows rows(consumer, writes);
  if (rows.mixer) fail(rows.mixer, "the schedule splits rows that this mixes");
  RowSplitter splitter(consumer);
  for (auto [use, axis] : rows.uses)
    if (axis != whole && !rows.tiles.contains(use->get()))
      use->set(splitter.remade(use->get(), axis));
  for (auto [tile, axis] : rows.tiles)
    Value(tile).setType(splitter.part_of(tile, axis, getElementTypeOrSelf(tile)));
  consumer.setCopies(consumer.getWarps() / 4);
  consumer.setWarps(4);
}

}  // namespace kiln::ir
