#include "compiler/analysis/uses.h"

#include "compiler/analysis/storage.h"
#include "compiler/ir/tensor_memory.h"

namespace kiln::ir {

namespace {

bool comes_before(Operation* a, Operation* b) {
  while (!a->getParentOp()->isProperAncestor(b)) a = a->getParentOp();
  while (b->getParentOp() != a->getParentOp()) b = b->getParentOp();
  return a->getBlock() == b->getBlock()
             ? a != b && a->isBeforeInBlock(b)
             : a->getParentRegion()->getRegionNumber() < b->getParentRegion()->getRegionNumber();
}

bool is_awaited_in_block(MmaOp product) {
  return llvm::any_of(product->getUsers(), [&](Operation* user) {
    auto next = dyn_cast<MmaOp>(user);
    return user->getBlock() == product->getBlock() &&
           (isa<WaitOp>(user) ||
            (next && next.getAccumulator() == product && is_awaited_in_block(next)));
  });
}

}  // namespace

SmallVector<Touch, 2> touches_of(Operation* op) {
  SmallVector<Touch, 2> touches;
  if (isa<WindowOp>(op)) return touches;
  auto copy = dyn_cast<CopyOp>(op);
  auto product = dyn_cast<MmaOp>(op);
  const bool async_proxy = copy ? copy.getEngine() == Engine::tma
                                : isa<TmemMmaOp>(op) || (product && product.getAsync());
  for (Value operand : op->getOperands()) {
    if (isa<MemoryType>(operand.getType())) touches.push_back({op, operand, Value(), true});
    auto window = operand.getDefiningOp<WindowOp>();
    if (!window) continue;
    const bool escapes = isa<AddressOp>(op);
    touches.push_back({op, window.getRoot(), operand,
                       escapes || hasEffect<MemoryEffects::Write>(op, operand), async_proxy,
                       escapes || op->hasAttr("per_thread") || window.getPeer()});
  }
  return touches;
}

SmallVector<Touch> touches_on(AllocOp alloc) {
  llvm::SetVector<Operation*> users;
  for (Operation* user : alloc->getUsers())
    isa<WindowOp>(user) ? users.insert_range(user->getUsers())
                        : static_cast<void>(users.insert(user));
  SmallVector<Operation*> ordered = users.takeVector();
  llvm::sort(ordered, comes_before);
  SmallVector<Touch> found;
  for (Operation* op : ordered)
    for (const Touch& touch : touches_of(op))
      if (touch.root == alloc) found.push_back(touch);
  return found;
}

SmallVector<Touch> touches_on(GlobalOp tensor, LaunchOp launch) {
  SmallVector<Touch> found;
  launch.walk<WalkOrder::PreOrder>([&](Operation* op) {
    for (const Touch& touch : touches_of(op))
      if (auto other = touch.root.getDefiningOp<GlobalOp>();
          other && other.getResource() == tensor.getResource())
        found.push_back(touch);
  });
  return found;
}

std::optional<int> fixed_inner_axis(AllocOp alloc) {
  if (alloc.getStorage()) return Storage(alloc).inner_axis();
  for (const Touch& touch : touches_on(alloc)) {
    if (isa<AddressOp>(touch.op)) return alloc.getType().getRank() - 1;
    auto copy = dyn_cast<CopyOp>(touch.op);
    if (!copy) continue;
    const Access global(touch.writes ? copy.getSource() : copy.getDestination());
    if (global.contiguous_axis() >= 0) return Access(touch.window).axes[global.contiguous_axis()];
  }
  return std::nullopt;
}

bool comes_from_memory(Value operand) {
  while (auto permute = operand.getDefiningOp<PermuteOp>()) operand = permute.getSource();
  auto load = operand.getDefiningOp<LoadOp>();
  return !is_tile(operand) || (load && !load->hasAttr(held_attribute));
}

bool may_read_local_buffer(MmaOp product) {
  auto wait = dyn_cast_or_null<WaitOp>(product->getNextNode());
  return target_of(product).wgmma && product.getAsync() &&
         ((wait && wait.getPending() == product) ||
          (product->getParentOfType<LaunchOp>()->hasAttr(fitted_attribute) &&
           is_awaited_in_block(product)));
}

bool fit_in_tensor_memory(LaunchOp launch) {
  int64_t columns = 0;
  for (MmaOp op : collect<MmaOp>(launch)) {
    const int64_t rows = shape_of(op)[0],
                  words = words_in(op) + (comes_from_memory(op.getA()) ? 0 : words_in(op.getA()));
    int64_t own = words / rows * ceil_div(rows, 128);
    for (const Value scales : op.getScales()) own += 2 * shape_of(scales)[1];
    columns += own * Team(op).copies;
  }
  return target_of(launch).tensor_memory &&
         columns * std::max<int64_t>(1, launch.getOccupancy()) <= tensor_memory_columns;
}

std::optional<Queue> queue_of(Operation* op) {
  if (auto product = dyn_cast<MmaOp>(op); product && product.getAsync()) return Queue::mma;
  auto copy = dyn_cast<CopyOp>(op);
  if (!copy || copy.getBarriers()) return std::nullopt;
  return copy.getEngine() == Engine::tma ? Queue::bulk : Queue::cp_async;
}

ThreadsAttr cp_async_layout(CopyOp copy) {
  const Access global(copy.getSource());
  const int inner = global.contiguous_axis();
  SmallVector<int> order{inner};
  for (int axis = global.rank() - 1; axis >= 0; --axis)
    if (axis != inner) order.push_back(axis);
  // Each gathered row costs a thread an index and an address, so it takes more of fewer rows.
  Point strip(global.shape);
  if (const int64_t line = 128 / global.bytes;
      !copy.getIndices().empty() && strip[inner] % line == 0 &&
      product(strip) / strip[inner] * 8 >= Team(copy).threads())
    strip[inner] = line;
  return blocked(copy.getContext(), strip, order, 16 / global.bytes, Team(copy).threads());
}

SmallVector<RoleOp> roles_beside(RoleOp role) {
  while (auto before = dyn_cast_or_null<RoleOp>(role->getPrevNode())) role = before;
  SmallVector<RoleOp> roles;
  for (; role; role = dyn_cast_or_null<RoleOp>(role->getNextNode())) roles.push_back(role);
  return roles;
}

bool loads_constant(Operation* op) {
  GlobalOp tensor = isa<LoadOp>(op) ? Access::of(op)->global : nullptr;
  return tensor && tensor.getConstant();
}

bool is_single_threaded(RoleOp role) {
  const WalkResult result = role.getBody()->walk([](Operation* op) {
    if (auto id = dyn_cast<IdOp>(op); id && !id.getUniform() && id.getId() <= Id::warp)
      return WalkResult::interrupt();
    if (auto copy = dyn_cast<CopyOp>(op))
      return WalkResult(success(copy.getEngine() == Engine::tma));
    if (isa<GridControlOp>(op)) return WalkResult::advance();
    if (auto load = dyn_cast<LoadOp>(op)) return WalkResult(success(!is_tile(load)));
    if (auto store = dyn_cast<StoreOp>(op)) return WalkResult(success(!is_tile(store.getValue())));
    if (auto atomic = dyn_cast<AtomicOp>(op))
      return WalkResult(success(!is_tile(atomic) && atomic.getOrdering() == Ordering::relaxed));
    const bool scalar =
        llvm::none_of(op->getResults(), is_tile) &&
        (isMemoryEffectFree(op) || is_control(op) ||
         isa<AwaitOp, ArriveOp, WaitOp, WaitGroupOp, FenceOp, TmemMmaOp, TmemCommitOp>(op));
    return WalkResult(success(scalar));
  });
  return !result.wasInterrupted();
}

bool reaches_other_blocks(Operation* op) {
  if (auto arrive = dyn_cast<ArriveOp>(op)) return arrive.getPeer() || arrive.getAllPeers();
  if (auto copy = dyn_cast<CopyOp>(op); copy && copy.getMulticast()) return true;
  if (auto commit = dyn_cast<TmemCommitOp>(op); commit && commit.getBlocks()) return true;
  return llvm::any_of(op->getOperands(), [](Value operand) {
    auto window = operand.getDefiningOp<WindowOp>();
    return window && window.getPeer();
  });
}

int64_t SharedStep::slots() const {
  int64_t count = items * digit.extent;
  for (const Digit& other : kept) count *= other.extent;
  return count;
}

SmallVector<SharedStep> shared_steps(const Distribution& tile, int axis, bool scan) {
  SmallVector<SharedStep> steps;
  const ArrayRef<int64_t> offsets = tile.offsets(axis);
  for (const PlacedDigit& digit : tile.digits_on(axis)) {
    if (digit.within_warp()) continue;
    SharedStep step{digit};
    for (const PlacedDigit& other : tile.digits()) {
      // A reduction has been through its shuffles by now; a scan goes strictly by rising step.
      const bool combined =
          other.axis == axis && (other.step <= digit.step || (!scan && other.within_warp()));
      if (other.axis != Digit::nowhere && !combined) step.kept.push_back(other);
    }
    const int64_t along = llvm::count_if(offsets, [&](int64_t o) { return o % digit.step == 0; });
    step.items = tile.register_count() / std::ssize(offsets) * (scan ? along : 1);
    steps.push_back(step);
  }
  return steps;
}

bool crosses_threads(Operation* op) {
  if (!isa<ConvertOp, ReshapeOp, ExtractOp, ConcatOp>(op)) return false;
  const Value from = op->getOperand(0), to = op->getResult(0);
  if (isa<ConvertOp>(op)) return from.getType() != to.getType();
  if (isa<ReshapeOp>(op))
    return reshaped(layout_of(from), shape_of(from), shape_of(to)) != layout_of(to);
  if (auto part = dyn_cast<ExtractOp>(op))
    return !holds_part(from.getType(), to.getType(), part.getAxis(), part.getBegin());
  const int axis = cast<ConcatOp>(op).getAxis();
  int64_t begin = 0;
  return llvm::any_of(op->getOperands(), [&](Value source) {
    begin += shape_of(source)[axis];
    return Distribution(source.getType()).is_padded(axis) ||
           !holds_part(to.getType(), source.getType(), axis, begin - shape_of(source)[axis]);
  });
}

bool holds_part(Type source, Type part, int axis, int64_t begin) {
  if (cast<RankedTensorType>(source).getEncoding() != cast<RankedTensorType>(part).getEncoding())
    return false;
  const Distribution whole(source), piece(part);
  return llvm::all_of(piece.offsets(axis), [&](int64_t offset) {
    return llvm::binary_search(whole.offsets(axis), begin + offset);
  });
}

}  // namespace kiln::ir
