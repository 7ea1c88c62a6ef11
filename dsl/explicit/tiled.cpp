#include "dsl/tiled.h"

#include "compiler/ir/products.h"
#include "compiler/layout/algebra.h"
#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/schedule.h"
#include "dsl/threads.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

/// A thread-value layout in the compiler's terms, checked against the role.
struct Arrangement {
  explicit Arrangement(const ThreadValueLayout& given) {
    const Shape& shape = given.shape;
    tracing().type_of(i32, shape);
    if (shape.empty() || given.layout.rank() != 2)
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

Layout column_major(llvm::ArrayRef<ir::Digit> digits, const Shape& shape) {
  std::vector<Layout::Leaf> leaves;
  for (const ir::Digit& digit : digits)
    if (digit.extent > 1)
      leaves.push_back(
          {digit.extent, digit.axis < 0 ? 0
                                        : digit.step * ir::product(llvm::ArrayRef(shape).take_front(
                                                           digit.axis))});
  return Layout::from_leaves(leaves);
}

ThreadValueLayout layout_from(const ir::Digits& threads, const ir::Digits& values,
                              const Shape& shape) {
  return {shape, Layout::of({column_major(threads, shape), column_major(values, shape)})};
}

ir::Product product_of(const TiledMma& tiled, const Shape& tile, int m, int n, int k,
                       Location where) {
  Trace::at(where);
  const std::optional<MmaAtom> atom = atom_named(target(), tiled.atom);
  if (!atom) {
    std::vector<std::string_view> others;
    for (const Target& other : targets())
      if (atom_named(other, tiled.atom)) others.push_back(other.name);
    reject("{} has no MMA atom '{}'{}{}", target().name, tiled.atom,
           others.empty() ? "" : "; these do: ", fmt::join(others, ", "));
  }
  if (tile.size() != 2 || tiled.along_m < 1 || tiled.along_n < 1)
    reject("a TiledMma repeats its atom over tiles of two axes");
  const int64_t rows = int64_t{atom->m} * tiled.along_m, columns = int64_t{atom->n} * tiled.along_n;
  ir::Product product(*atom, tiled.along_m, tiled.along_n, m < 0 ? rows : tile[m],
                      n < 0 ? columns : tile[n], k < 0 ? atom->k : tile[k]);
  if (product.m % rows != 0 || product.n % columns != 0 || product.k % atom->k != 0)
    reject("{}x{} atoms {} do not tile [{}]", tiled.along_m, tiled.along_n, atom->name,
           fmt::join(tile, ","));
  return product;
}

}  // namespace

ThreadValueLayout TiledCopy::over(const Shape& tile, Location where) const {
  const int rank = static_cast<int>(tile.size());
  if (threads.rank() != rank || values.rank() > rank)
    refuse_at(where, "the layouts {} and {} do not have a mode for each axis of [{}]",
              to_string(threads), to_string(values), fmt::join(tile, ","));
  // Each leaf is a digit of the index that its layout gives, with its stride as the place value.
  std::multimap<int64_t, ir::Digit> by_thread, by_value;
  ir::Digits repeats;
  for (int axis = 0; axis < rank; ++axis) {
    int64_t span = 1;
    const auto place = [&](const Layout& mode, std::multimap<int64_t, ir::Digit>& digits) {
      for (auto [extent, stride] : mode.leaves())
        digits.insert({stride, {extent, axis, std::exchange(span, span * extent)}});
    };
    if (axis < values.rank()) place(values.mode(axis), by_value);
    place(threads.mode(axis), by_thread);
    if (tile[axis] < 1 || tile[axis] % span != 0)
      refuse_at(where, "the copy covers {} elements of axis {}, which does not divide [{}]", span,
                axis, fmt::join(tile, ","));
    repeats.push_back({tile[axis] / span, axis, span});
  }
  if (threads.size() != threads.cosize() || values.size() != values.cosize())
    refuse_at(where, "a TiledCopy's layouts must number their elements without gaps");
  ir::Digits value_digits(llvm::make_second_range(by_value));
  value_digits.append(repeats);
  return layout_from(ir::Digits(llvm::make_second_range(by_thread)), value_digits, tile);
}

ThreadValueLayout TiledMma::a(const Shape& tile, Location where) const {
  const ir::Product product = product_of(*this, tile, 0, -1, 1, where);
  const MmaAtom& one = product.atom;
  ir::Digits values = *ir::digits_of(one.a.mode(1), {one.m, one.k});
  values.append(
      {{product.m / one.m / along_m, 0, int64_t{one.m} * along_m}, {product.k / one.k, 1, one.k}});
  return layout_from(product.a_threads(), values, tile);
}

ThreadValueLayout TiledMma::b(const Shape& tile, Location where) const {
  const ir::Product product = product_of(*this, tile, -1, 1, 0, where);
  const MmaAtom& one = product.atom;
  if (one.asynchronous) reject("{} reads its second operand from shared memory", one.name);
  ir::Digits values = *ir::digits_of(one.b.mode(1), {one.n, one.k});
  for (ir::Digit& digit : values)
    if (digit.axis != ir::Digit::nowhere) digit.axis = 1 - digit.axis;
  values.append({{product.columns_per_group() / one.n, 1, one.n}, {product.k / one.k, 0, one.k}});
  return layout_from(product.b_threads(), values, tile);
}

ThreadValueLayout TiledMma::c(const Shape& tile, Location where) const {
  const ir::Product product = product_of(*this, tile, 0, 1, -1, where);
  const MmaAtom& one = product.atom;
  ir::Digits values = *ir::digits_of(one.c.mode(1), {one.m, one.n});
  values.append({{product.m / one.m / along_m, 0, int64_t{one.m} * along_m},
                 {product.columns_per_group() / one.n, 1, one.n}});
  return layout_from(product.c_threads(), values, tile);
}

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
  if (tile.rank() != std::ssize(layout.shape))
    reject("the layout is for a tile of [{}], not {}", fmt::join(layout.shape, ","),
           to_string(tile));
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
