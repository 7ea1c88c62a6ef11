#include "kiln/compiler/ir/access.h"

#include <numeric>

namespace kiln::ir {

Access::Access(Value value) : window(value.getDefiningOp<WindowOp>()) {
  global = window.getRoot().getDefiningOp<GlobalOp>();
  alloc = window.getRoot().getDefiningOp<AllocOp>();
  element = window.getType().getTile().getElementType();
  bytes = bytes_of(element);
  shape = window.getType().getTile().getShape();
  axes = window.getAxes();
  origin = window.getOrigin();
}

std::optional<Access> Access::of(Operation* op) {
  auto describe = [](auto access_op) {
    Access access(access_op.getWindow());
    access.indices = access_op.getIndices();
    access.index_axes = access_op.getIndexAxes();
    access.mask = access_op.getMask();
    access.per_thread = access_op.getPerThread();
    return access;
  };
  if (auto load = dyn_cast<LoadOp>(op)) return describe(load);
  if (auto store = dyn_cast<StoreOp>(op)) return describe(store);
  if (auto atomic = dyn_cast<AtomicOp>(op)) return describe(atomic);
  return std::nullopt;
}

Access Access::source_of(CopyOp copy) {
  Access access(copy.getSource());
  access.indices = copy.getIndices();
  access.index_axes = copy.getIndexAxes();
  access.mask = copy.getMask();
  return access;
}

SmallVector<Sweep> Access::sweeps() const {
  WindowOp view = window;
  SmallVector<Sweep> list;
  for (ArrayRef<int> n = view.getSweeps(); n.size() >= Sweep::fields; n = n.slice(Sweep::fields))
    list.push_back({n[0], n[1], n[2], n[3], n[4]});
  return list;
}

int Access::axis_along(int root_axis) const {
  const auto* found = llvm::find(axes, root_axis);
  return found == axes.end() ? -1 : static_cast<int>(found - axes.begin());
}

Value Access::index_on(int root_axis) const {
  const auto* found = llvm::find(index_axes, root_axis);
  return found == index_axes.end() ? Value() : indices[found - index_axes.begin()];
}

bool Access::is_regular_along(int axis) const {
  auto varies = [&](Value tile) { return tile && is_tile(tile) && shape_of(tile)[axis] > 1; };
  return !varies(mask) && llvm::none_of(indices, varies) &&
         (axes[axis] < 0 || !index_on(axes[axis]));
}

int Access::contiguous_axis() const {
  GlobalOp tensor = global;
  for (int axis = rank() - 1; axis >= 0; --axis)
    if (axes[axis] >= 0 && shape[axis] > 1 && constant_of(tensor.getStrides()[axes[axis]]) == 1)
      return axis;
  return -1;
}

int64_t Access::run_alignment(int axis) const {
  WindowOp view = window;
  GlobalOp tensor = global;
  if (view.getAligned()) return 16;
  int64_t alignment = std::gcd<int64_t>(16, known_multiple(tensor.getAddress()));
  for (int root_axis = 0; root_axis < root_rank(); ++root_axis) {
    const int along = axis_along(root_axis);
    const bool varies = index_on(root_axis) || (along >= 0 && along != axis && shape[along] > 1);
    const int64_t coordinate = varies ? 1 : known_multiple(origin[root_axis]);
    alignment =
        std::gcd(alignment, coordinate * known_multiple(tensor.getStrides()[root_axis]) * bytes);
  }
  return std::max<int64_t>(alignment, bytes);
}

int64_t Access::edge_multiple(int axis) const {
  WindowOp view = window;
  if (view.getEnd().empty()) return 0;
  const int root_axis = axes[axis];
  return std::gcd(known_multiple(origin[root_axis]),
                  std::gcd(known_multiple(view.getBegin()[root_axis]),
                           known_multiple(view.getEnd()[root_axis])));
}

namespace {

/// Whether the sweeps fit in the fields of an im2col map, which share 16 bits.
bool fits_im2col(const Access& access) {
  const SmallVector<Sweep> sweeps = access.sweeps();
  if (sweeps.empty() || std::ssize(sweeps) + 2 != access.root_rank() || access.mask ||
      access.contiguous_axis() != 1 || access.shape[0] < 2 || access.shape[0] > 256)
    return false;
  const int half = 1 << (16 / sweeps.size() - 1);
  return llvm::all_of(sweeps, [&](const Sweep& sweep) {
    return std::min(sweep.lower, sweep.upper) >= -half &&
           std::max(sweep.lower, sweep.upper) < half && sweep.step <= 8 && sweep.span <= 2 * half;
  });
}

/// A map with two more axes can cut a tile's rows off at any end, but not at a beginning too.
bool can_end_early(const Access& access, int root_axis) {
  const int along = access.axis_along(root_axis);
  return access.root_rank() <= 3 && access.indices.empty() && along >= 0 &&
         along != access.contiguous_axis() && access.shape[along] > 1 &&
         is_never_negative(access.origin[root_axis]);
}

}  // namespace

std::optional<SmallVector<int>> tma_axes(const Access& access, std::string* why_not) {
  auto refuse = [&](const char* reason) {
    if (why_not) *why_not = reason;
    return std::nullopt;
  };
  WindowOp window = access.window;
  GlobalOp tensor = access.global;
  if (!target_of(window).tma) return refuse("the target has no TMA");
  const bool im2col = fits_im2col(access);
  if (!im2col && (!access.indices.empty() || access.mask))
    return refuse("the access is indexed or masked");
  const int inner = access.contiguous_axis();
  if (inner < 0) return refuse("no axis of the tile has stride 1");
  if (access.root_rank() > 5) return refuse("the tensor has more than 5 axes");
  for (auto [axis, extent] : llvm::zip(access.axes, access.shape))
    if (axis < 0 && extent > 1 && !im2col) return refuse("the tile repeats elements");
  if (llvm::count_if(access.shape, [](int64_t extent) { return extent > 1; }) > 2)
    return refuse("the tile has more than 2 axes");
  if (!llvm::all_of(tensor->getOperands(), is_host_value))
    return refuse("the tensor's place or size is known only on the device");
  if (known_multiple(tensor.getAddress()) % 16 != 0 ||
      access.shape[inner] * access.bytes % 16 != 0 ||
      known_multiple(access.origin[access.axes[inner]]) * access.bytes % 16 != 0)
    return refuse("the tile's rows do not start and end on 16-byte boundaries");
  SmallVector<int> order{access.axes[inner]};
  for (int axis = access.root_rank() - 1; axis >= 0; --axis) {
    if (!window.getEnd().empty() &&
        (constant_of(window.getBegin()[axis]) != 0 ||
         (window.getEnd()[axis] != tensor.getExtents()[axis] && !can_end_early(access, axis))))
      return refuse("its edges are not those of the whole tensor");
    if (!tensor.getExtents()[axis].getType().isInteger(32) &&
        !(window->getParentOfType<ProgramOp>()->hasAttr(short_axes_attribute)))
      return refuse("an extent may not fit in 32 bits");
    if (axis == order.front()) continue;
    const Value stride = tensor.getStrides()[axis];
    if (known_multiple(stride) * access.bytes % 16 != 0 || constant_of(stride).value_or(1) < 0)
      return refuse("a stride is negative, or no multiple of 16 bytes");
    order.push_back(axis);
  }
  if (im2col)
    for (auto [place, sweep] : llvm::enumerate(access.sweeps()))
      std::swap(order[place + 1], *llvm::find(order, sweep.root_axis));
  return order;
}

Value new_shared(OpBuilder& builder, Location where, StringRef name, ArrayRef<int64_t> shape,
                 Type element) {
  const int rank = static_cast<int>(shape.size());
  const Value root = AllocOp::create(builder, where, builder.getType<MemoryType>(element, rank),
                                     name, shape, StorageAttr(), IntegerAttr());
  const SmallVector<Value> origin(rank, arith::ConstantIntOp::create(builder, where, 0, 32));
  return WindowOp::create(
      builder, where, builder.getType<WindowType>(RankedTensorType::get(shape, element)), root,
      origin, ValueRange(), ValueRange(), Value(), llvm::to_vector(llvm::seq<int>(rank)));
}

Value sub_window(OpBuilder& builder, Location where, Value window, ArrayRef<int64_t> offset,
                 ArrayRef<int64_t> shape) {
  Access whole(window);
  for (auto [root_axis, distance] : llvm::zip_equal(whole.axes, offset)) {
    if (root_axis < 0 || distance == 0) continue;
    Value& origin = whole.origin[root_axis];
    const Value step = arith::ConstantIntOp::create(builder, where, origin.getType(), distance);
    origin = builder.createOrFold<arith::AddIOp>(where, origin, step);
  }
  return WindowOp::create(builder, where,
                          builder.getType<WindowType>(RankedTensorType::get(shape, whole.element)),
                          whole.window.getRoot(), whole.origin, whole.window.getBegin(),
                          whole.window.getEnd(), whole.window.getPeer(), whole.axes);
}

Value load_window(OpBuilder& builder, Location where, Value window, Attribute layout) {
  const Type tile = cast<WindowType>(window.getType()).getTile().cloneWithEncoding(layout);
  return LoadOp::create(builder, where, tile, window, ValueRange(), Value(), Value());
}

StoreOp store_window(OpBuilder& builder, Location where, Value window, Value value) {
  return StoreOp::create(builder, where, window, ValueRange(), Value(), value);
}

}  // namespace kiln::ir
