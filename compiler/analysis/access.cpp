#include "compiler/analysis/access.h"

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
  auto describe = [](auto access_op, Value data) {
    Access access(access_op.getWindow());
    access.indices = access_op.getIndices();
    access.index_axes = access_op.getIndexAxes();
    access.mask = access_op.getMask();
    access.data = data;
    access.per_thread = access_op.getPerThread();
    return access;
  };
  if (auto load = dyn_cast<LoadOp>(op)) return describe(load, load);
  if (auto store = dyn_cast<StoreOp>(op)) return describe(store, store.getValue());
  if (auto atomic = dyn_cast<AtomicOp>(op)) return describe(atomic, atomic);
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

int64_t Access::extent_along(int root_axis) const {
  return axis_along(root_axis) < 0 ? 1 : shape[axis_along(root_axis)];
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
    const bool varies =
        index_on(root_axis) || (axis_along(root_axis) != axis && extent_along(root_axis) > 1);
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

Value new_alloc(IrBuilder& at, StringRef name, ArrayRef<int64_t> shape, Type element) {
  return at.emit<AllocOp>(at.getType<MemoryType>(element, shape.size()), name, shape, StorageAttr(),
                          IntegerAttr());
}

Value new_shared(IrBuilder& at, StringRef name, ArrayRef<int64_t> shape, Type element) {
  const Value root = new_alloc(at, name, shape, element);
  return new_window(at, root, Registers(shape.size(), at.i32(0)),
                    llvm::to_vector(llvm::seq<int>(std::ssize(shape))), shape);
}

Value new_window(IrBuilder& at, Value root, ValueRange origin, ArrayRef<int> axes,
                 ArrayRef<int64_t> shape) {
  const auto tile = RankedTensorType::get(shape, cast<MemoryType>(root.getType()).getElement());
  return at.emit<WindowOp>(at.getType<WindowType>(tile), root, origin, ValueRange(), ValueRange(),
                           Value(), axes);
}

Value sub_window(IrBuilder& at, Value window, ArrayRef<int64_t> offset, ArrayRef<int64_t> shape) {
  Access whole(window);
  for (auto [axis, distance] : llvm::zip_equal(whole.axes, offset))
    if (axis >= 0 && distance != 0) whole.origin[axis] = at.add(whole.origin[axis], distance);
  return at.emit<WindowOp>(at.getType<WindowType>(RankedTensorType::get(shape, whole.element)),
                           whole.window.getRoot(), whole.origin, whole.window.getBegin(),
                           whole.window.getEnd(), whole.window.getPeer(), whole.axes);
}

Value share_of_window(IrBuilder& at, Value window, int axis, int64_t parts, Value index) {
  Access whole(window);
  Point shape(whole.shape);
  shape[axis] /= parts;
  if (const int along = whole.axes[axis]; along >= 0)
    whole.origin[along] = at.add(whole.origin[along], at.mul(index, shape[axis]));
  auto part = cast<WindowOp>(at.clone(*whole.window));
  part.getOriginMutable().assign(whole.origin);
  part.getResult().setType(at.getType<WindowType>(RankedTensorType::get(shape, whole.element)));
  return part;
}

LoadOp load_window(IrBuilder& at, Value window, Attribute layout) {
  RankedTensorType tile = cast<WindowType>(window.getType()).getTile();
  return at.emit<LoadOp>(tile.cloneWithEncoding(layout), window, ValueRange(), Value(), Value());
}

StoreOp store_window(IrBuilder& at, Value window, Value value) {
  return at.emit<StoreOp>(window, ValueRange(), Value(), value);
}

}  // namespace kiln::ir
