#include "dsl/core/memory.h"

#include "compiler/analysis/storage.h"
#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

mlir::Value to_memory(const Tensor& tensor, const Value& value, const Shape& shape,
                      std::string_view what) {
  const Value typed =
      converted_safely(value, tensor.dtype(), fmt::format("{} to this tensor", what));
  return tracing().get(broadcast_to(cast(typed, stored_type(tensor.dtype())), shape));
}

Value from_memory(const Tensor& tensor, mlir::Value value) {
  return cast(tracing().wrap(value, stored_type(tensor.dtype())), tensor.dtype());
}

void note_written(const Tensor& tensor) {
  if (tensor.state().is_global()) tracing().call.note_written(tensor.state().resource);
}

Value strong_access(ir::Update update, const Tensor& at, const Values& values,
                    const AtomicOptions& options, std::string_view what, bool check_bounds = true) {
  Trace& trace = tracing();
  if (is_threads_own(at) && at.rank() > 0) {
    const Values masks = spread(options.mask.defined() ? options.mask : true, at);
    const auto operands =
        llvm::map_to_vector(values, [&](const Value& v) { return spread(v, at); });
    Values old;
    for (auto [i, mask] : llvm::enumerate(masks)) {
      Values own;
      for (const Values& operand : operands) own.push_back(operand[i]);
      old.push_back(strong_access(update, at(i), own, {mask, options.order, options.scope}, what,
                                  check_bounds));
    }
    return gathered(old, at);
  }
  const Selection selection = select(at, what, options.mask, check_bounds);
  const auto operands = llvm::map_to_vector(
      values, [&](const Value& v) { return to_memory(at, v, selection.shape, what); });
  if (update != ir::Update::load) note_written(at);
  const auto ordering = static_cast<ir::Ordering>(std::max(0, static_cast<int>(options.order) - 1));
  return from_memory(
      at, trace.emit<ir::AtomicOp>(trace.type_of(stored_type(at.dtype()), selection.shape),
                                   selection.window, selection.indices, selection.mask, operands,
                                   mlir::Value(), update, ordering,
                                   static_cast<ir::Reach>(options.scope), selection.index_axes));
}

enum class Takes : uint8_t { integers, words, sums };

void check_atomic(const Tensor& at, Location where, std::string_view what, Takes takes) {
  Trace::in_launch(where, what);
  const DType type = at.dtype();
  const bool half = takes == Takes::sums && (type == f16 || type == bf16);
  if ((size_of(type) < 4 && !half) || (takes == Takes::integers && is_float(type)))
    reject("{} works on {}, not on {}", what,
           takes == Takes::integers ? "32 and 64-bit integers"
           : takes == Takes::words  ? "32 and 64-bit types"
                                    : "f16, bf16, and 32 and 64-bit types",
           name_of(type));
  if (type == bf16) require_feature(&Target::tma, "atomic_add on bf16");
}

Value update(ir::Update kind, const Tensor& at, const Operand& value, const AtomicOptions& options,
             std::string_view what, Takes takes) {
  check_atomic(at, value.where, what, takes);
  return strong_access(kind, at, {value}, options, what);
}

/// Floats without a sign bit are ordered as signed integers, and those with one in the reverse
/// order of unsigned integers. A NaN gets the bits that win.
Value update_extreme(const Tensor& at, const Operand& value, const AtomicOptions& options,
                     bool greatest) {
  using enum ir::Update;
  const char* what = greatest ? "atomic_max" : "atomic_min";
  if (is_unsigned(at.dtype()))
    return update(greatest ? umax : umin, at, value, options, what, Takes::words);
  if (!is_float(at.dtype()))
    return update(greatest ? max : min, at, value, options, what, Takes::words);
  check_atomic(at, value.where, what, Takes::words);
  const DType type = signed_of_size(size_of(at.dtype()));
  const Value real = converted_safely(value, at.dtype(), what);
  const Value bits = where(isnan(real), greatest ? highest(type) : -1, bitcast(real, type));
  const auto where_sign = [&](ir::Update kind, const Value& wanted) {
    const AtomicOptions part{options.mask.defined() ? options.mask && wanted : wanted,
                             options.order, options.scope};
    return strong_access(kind, at.view(type), {bits}, part, what);
  };
  const Value positive = where_sign(greatest ? max : min, bits >= 0);
  return bitcast(positive | where_sign(greatest ? umin : umax, bits < 0), at.dtype());
}

}  // namespace

Value load(const Tensor& source, const AccessOptions& options, Location where) {
  Trace& trace = Trace::in_launch(where, "load");
  if (is_threads_own(source) && options.order == Order::weak) return load_own(source, options);
  const Value padding =
      converted_safely(options.padding, source.dtype(), "the padding of this load");
  const auto padded = [&](const Value& loaded) {
    return kiln::where(options.mask.defined() ? valid(source) && options.mask : valid(source),
                       loaded, padding);
  };
  if (options.order != Order::weak) {
    if (options.order > Order::acquire) reject("a load is weak, relaxed or acquire");
    const Value loaded =
        strong_access(ir::Update::load, source, {}, {options.mask, options.order, options.scope},
                      "load", options.check_bounds);
    return constant_of(options.padding) == 0 ? loaded : padded(loaded);
  }
  const Selection selection = select(source, "load", options.mask, options.check_bounds);
  const bool plain = constant_of(options.padding) == 0 || padding.rank() > 0;
  const mlir::Value fill = plain ? mlir::Value() : to_memory(source, padding, {}, "load");
  const Value loaded = from_memory(
      source, trace.emit<ir::LoadOp>(trace.type_of(stored_type(source.dtype()), selection.shape),
                                     selection.window, selection.indices, selection.mask, fill,
                                     !options.allow_tma, static_cast<ir::Caching>(options.cache),
                                     selection.index_axes));
  return padding.rank() > 0 ? padded(loaded) : loaded;
}

void store(const Tensor& destination, const Operand& value, const AccessOptions& options) {
  Trace& trace = Trace::in_launch(value.where, "store");
  if (is_threads_own(destination) && options.order == Order::weak)
    return store_own(destination, value, options);
  if (options.order != Order::weak) {
    if (options.order == Order::acquire || options.order == Order::acq_rel)
      reject("a store is weak, relaxed or release");
    strong_access(ir::Update::store, destination, {value},
                  {options.mask, options.order, options.scope}, "a store", options.check_bounds);
    return;
  }
  const Selection selection = select(destination, "store", options.mask, options.check_bounds);
  const mlir::Value data = to_memory(destination, value, selection.shape, "a store");
  note_written(destination);
  trace.emit<ir::StoreOp>(selection.window, selection.indices, selection.mask, data,
                          !options.allow_tma, static_cast<ir::Caching>(options.cache),
                          selection.index_axes);
}

Value valid(const Tensor& tile, Location where) {
  Trace::in_launch(where, "valid");
  if (is_threads_own(tile)) return valid_own(tile);
  const Shape shape = tile_shape(tile, "valid");
  const Resolved view = resolve(tile.state(), shape);
  Value inside = view.mask;
  for (const Resolved::Placed& axis : view.axes) inside = inside && is_inside(axis, shape);
  return broadcast_to(inside, shape);
}

Value coords(const Tensor& tile, int axis, Location where) {
  Trace::in_launch(where, "coords");
  if (tile.state().is_indexed()) reject("coords must come before `take` or `elements`");
  TensorState view = tile.state();
  const int own = view.own_axis(checked_axis(axis, tile.rank(), "coords"));
  return iota(tile_shape(tile, "coords"), axis) + (view.axes[own].origin - view.axes[own].base);
}

Value gather(const Tensor& source, const Values& indices, const AccessOptions& options,
             Location where) {
  return load(elements(source, indices, where), options, where);
}

void scatter(const Tensor& destination, const Values& indices, const Operand& value,
             const AccessOptions& options) {
  store(elements(destination, indices, value.where), value, options);
}

Value atomic_add(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update(ir::Update::add, at, value, options, "atomic_add", Takes::sums);
}
Value atomic_max(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update_extreme(at, value, options, true);
}
Value atomic_min(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update_extreme(at, value, options, false);
}
Value atomic_and(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update(ir::Update::bit_and, at, value, options, "atomic_and", Takes::integers);
}
Value atomic_or(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update(ir::Update::bit_or, at, value, options, "atomic_or", Takes::integers);
}
Value atomic_xor(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update(ir::Update::bit_xor, at, value, options, "atomic_xor", Takes::integers);
}
Value atomic_exchange(const Tensor& at, const Operand& value, const AtomicOptions& options) {
  return update(ir::Update::exchange, at, value, options, "atomic_exchange", Takes::words);
}
Value atomic_cas(const Tensor& at, const Operand& expected, const Operand& value,
                 const AtomicOptions& options) {
  check_atomic(at, value.where, "atomic_cas", Takes::words);
  return strong_access(ir::Update::cas, at, {expected, value}, options, "atomic_cas");
}

Tensor shared(const Shape& shape, DType type, std::string_view name, Location where) {
  Trace::in_launch(where, "shared");
  return shared_tensor(shape, type, name, nullptr);
}

Tensor shared(const Layout& layout, int swizzle_bytes, DType type, std::string_view name,
              Location where) {
  Trace::in_launch(where, "shared");
  if (!llvm::is_contained({0, 32, 64, 128}, swizzle_bytes))
    reject("shared: the swizzle is 0, 32, 64 or 128 bytes, not {}", swizzle_bytes);
  return shared_with(
      swizzle_bytes ? layout.swizzled(hardware_swizzle(swizzle_bytes, type)) : layout, type, name,
      where);
}

Tensor detail::shared_with(const Layout& layout, DType type, std::string_view name,
                           Location where) {
  Trace& trace = Trace::in_launch(where, "shared");
  if (layout.axis_count() > 0) reject("shared: {} gives no offsets", to_string(layout));
  if (layout.cosize() > trace.options.target->shared_bytes)
    reject("'{}' spans {} elements, more than {} has bytes of shared memory", name, layout.cosize(),
           trace.options.target->name);
  const Swizzle swizzle = layout.swizzle();
  const int bytes = swizzle.bits() == 0 ? 0 : 16 << std::min(swizzle.bits(), 3);
  Offsets offsets{layout.plain(), layout.offset()};
  if ((bytes && swizzle != hardware_swizzle(bytes, type)) || !layout.offset().is(0)) {
    const int64_t capacity = ir::round_up(layout.cosize(), swizzle.block());
    TensorState view = shared_tensor({capacity}, type, name, nullptr).state();
    view.swizzle = swizzle;
    return make_view(flattened(view, offsets, capacity));
  }
  Shape shape;
  ir::Digits digits;
  for (const Layout& mode : offsets.layout.modes()) {
    for (const auto& [extent, stride] : (mode.depth() > 0 ? coalesce(mode) : mode).leaves())
      digits.push_back({extent, static_cast<int>(shape.size()), stride});
    shape.push_back(mode.size());
  }
  TensorState view =
      shared_tensor(shape, type, name, trace.builder.getAttr<ir::StorageAttr>(digits, bytes))
          .state();
  view.layout = make_identity_layout(layout.shape());
  view.offsets = offsets;
  return make_view(view);
}

}  // namespace kiln
