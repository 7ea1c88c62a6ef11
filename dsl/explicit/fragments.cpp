#include "dsl/fragments.h"

#include "compiler/ir/distribution.h"
#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/schedule.h"
#include "dsl/threads.h"
#include "dsl/trace/integer.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

/// A thread-value layout in the compiler's terms, checked against the role.
struct Arrangement {
  explicit Arrangement(const ThreadValueLayout& given) {
    const Shape& shape = given.shape;
    tracing().type_of(i32, shape);
    if (shape.empty() || given.layout.rank() != 2 || given.layout.is_swizzled() ||
        given.layout.axis_count() > 0)
      reject("{} is not a (thread, value) layout of a tile", to_string(given.layout));
    if (const int count = current_role().warps * 32; given.layout.mode(0).size() != count)
      reject("the layout {} is for {} threads, and the role has {}", to_string(given.layout),
             given.layout.mode(0).size(), count);
    const auto refuse = [&]() __attribute__((noreturn)) {
      reject("the layout {} does not give each element of [{}] to a thread, in an even pattern",
             to_string(given.layout), fmt::join(shape, ","));
    };
    const std::optional<ir::Digits> by_thread = ir::digits_of(given.layout.mode(0), shape),
                                    by_value = ir::digits_of(given.layout.mode(1), shape);
    if (!by_thread || !by_value || given.layout.mode(1).size() > max_tile_elements) refuse();
    thread_digits = *by_thread;
    const mlir::ScopedDiagnosticHandler quiet(tracing().builder.getContext(),
                                              [](mlir::Diagnostic&) {});
    if (failed(ir::ThreadsAttr::verify([] { return mlir::emitError(tracing().location); },
                                       thread_digits)))
      refuse();
    threads = ir::make_layout(tracing().builder.getContext(), thread_digits, shape);

    const ir::Distribution tile(threads.getDigits(), shape);
    llvm::DenseSet<int64_t> covered;
    for (int64_t value = 0; value < given.layout.mode(1).size(); ++value) {
      const ir::Point& point = points.emplace_back(ir::point_at(*by_value, value, tile.rank()));
      const std::optional<int64_t> reg = tile.register_at(point);
      if (!reg) refuse();
      covered.insert(*reg);
      int64_t& offset = offsets.emplace_back(0);
      for (auto [coordinate, extent] : llvm::zip(point, shape))
        offset = offset * extent + coordinate;
    }
    if (std::ssize(covered) != tile.register_count()) refuse();
  }

  ir::ThreadsAttr threads;
  ir::Digits thread_digits;
  std::vector<ir::Point> points;  ///< Of each value, from the thread's first element.
  llvm::SmallVector<int64_t> offsets;
};

void check_shape(const Shape& shape, const ThreadValueLayout& layout) {
  if (shape != layout.shape)
    reject("the layout is for a tile of [{}], not [{}]", fmt::join(layout.shape, ","),
           fmt::join(shape, ","));
}

Value with_layout(mlir::Value tile, DType type, const ThreadValueLayout& layout) {
  Value value = tracing().wrap(tile, type);
  tracing().layout_of(value) = std::make_shared<const ThreadValueLayout>(layout);
  return value;
}

}  // namespace

Value arrange(const Operand& tile, const ThreadValueLayout& layout) {
  Trace& trace = Trace::in_launch(tile.where, "arrange");
  check_shape(tile.shape(), layout);
  const mlir::Value source = trace.get(tile);
  return with_layout(
      trace.emit<ir::ArrangeOp>(source.getType(), source, Arrangement(layout).threads),
      tile.dtype(), layout);
}

Values fragment(const Operand& tile, const ThreadValueLayout& layout) {
  Trace& trace = Trace::in_launch(tile.where, "fragment");
  check_shape(tile.shape(), layout);
  const Arrangement held(layout);
  const llvm::SmallVector<mlir::Type> types(held.offsets.size(), trace.type_of(tile.dtype()));
  trace.launch->has_thread_values = true;
  Values elements;
  for (const mlir::Value element :
       trace.emit<ir::FragmentOp>(types, trace.get(tile), held.threads, held.offsets).getElements())
    elements.push_back(trace.wrap(element, tile.dtype()));
  return elements;
}

Values fragment(const Operand& tile) {
  Trace& trace = Trace::in_launch(tile.where, "fragment");
  const auto layout = tile.rank() > 0 ? trace.layout_of(tile) : nullptr;
  if (!layout)
    reject("fragment: the compiler chooses this tile's layout; name the one that you want");
  return fragment(tile, *layout);
}

Value from_fragment(const Values& elements, const ThreadValueLayout& layout, Location where) {
  Trace& trace = Trace::in_launch(where, "from_fragment");
  const Arrangement held(layout);
  if (elements.size() != held.offsets.size() || !common_shape(elements, "from_fragment").empty())
    reject("from_fragment: the layout gives each thread {} scalars, not these {} values",
           held.offsets.size(), elements.size());
  const DType type = common_type(elements);
  const auto scalars = unified(elements, type, "from_fragment");
  return with_layout(trace.emit<ir::AssembleOp>(trace.type_of(type, layout.shape), scalars,
                                                held.threads, held.offsets),
                     type, layout);
}

std::vector<Tensor> partition(const Tensor& tile, const ThreadValueLayout& layout, Location where) {
  Trace::in_launch(where, "partition");
  const auto fits = [](const Value& extent, int64_t wanted) {
    return constant_of(extent).value_or(wanted) == wanted;
  };
  if (!std::ranges::equal(tile.shape(), layout.shape, fits))
    reject("the layout {} is for a tile of [{}], not {}", to_string(layout.layout),
           fmt::join(layout.shape, ","), to_string(tile));
  for (auto [extent, wanted] : llvm::zip(tile.shape(), layout.shape))
    require_leaf(
        is_equal(extent, wanted),
        fmt::format("partition: the layout is for a tile of [{}]", fmt::join(layout.shape, ",")));
  const Arrangement held(layout);
  Values first(tile.rank(), per_thread(cast(0, i32)));
  Value rest = cast(thread(), u32);
  for (const ir::Digit& digit : held.thread_digits) {
    if (digit.axis != ir::Digit::nowhere)
      first[digit.axis] = first[digit.axis] + cast(rest % digit.extent, i32) * digit.step;
    rest = rest / digit.extent;
  }
  std::vector<Tensor> parts;
  for (const ir::Point& point : held.points) {
    Values place = first;
    for (auto [coordinate, offset] : llvm::zip(place, point)) coordinate = coordinate + offset;
    parts.push_back(elements(tile, place));
  }
  return parts;
}

}  // namespace kiln
