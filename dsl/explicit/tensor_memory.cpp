#include "dsl/tensor_memory.h"

#include "compiler/ir/tensor_memory.h"
#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/explicit/scales.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

constexpr int cell_bytes = 4;

mlir::Value first_cell(const TensorMemory& matrix) {
  return tracing().get(cast(matrix.first_column, i32) / (cell_bytes / size_of(matrix.dtype)));
}

ir::ThreadsAttr layout_for(const TensorMemory& matrix, const ThreadValueLayout* wanted) {
  Trace& trace = tracing();
  const int warps = current_role().warps;
  ir::RoleOp role = trace.scopes.role();
  if (warps == 0 || warps % 4 != 0 || (role && role.getFirstWarp() % 4 != 0))
    reject(
        "tensor memory is reached by whole warpgroups: give the launch or role 4, 8, ... warps, "
        "from a multiple of 4");
  const auto [rows, columns] = std::pair(matrix.shape[0], matrix.shape[1]);
  if (wanted && rows % 128 == 0 && coalesce(wanted->layout.mode(0)) == Layout(128, 1))
    return ir::make_layout(trace.builder.getContext(), {{128, 0, 1}}, matrix.shape);
  const int size = size_of(matrix.dtype);
  const DType like = size == 1 ? e4m3 : size == 2 ? f16 : tf32;
  // As a product's result if the columns allow it, and else as its first operand.
  const auto result = ir::tensor_memory_product(target(), like, warps, rows, columns, 32);
  const ir::Digits digits =
      size == cell_bytes && result
          ? result->c_threads()
          : ir::tensor_memory_product(target(), like, warps, rows, 8 * warps, 32)->a_threads();
  return ir::make_layout(trace.builder.getContext(), digits, matrix.shape);
}

void check_scales(const BlockScales& scales, const Shape& a, const TensorMemory& acc) {
  const ScaledTypes formats = types_of(scales.format);
  const int64_t count = a[1] * (formats.element == "e2m1" ? 2 : 1) / formats.group;
  if (a[0] % 128 != 0 || acc.shape[1] % 128 != 0 || count % 4 != 0)
    reject("start_mma: with scales, M and N are multiples of 128, and K of {}", 4 * formats.group);
  for (const auto& [matrix, rows] : {std::pair(scales.a, a[0]), std::pair(scales.b, acc.shape[1])})
    if (matrix.shape != Shape{128, rows * count / 128} || matrix.dtype != u32)
      reject("start_mma: the scales of {} rows take a u32[128,{}]", rows, rows * count / 128);
  const Value &first = scales.a.first_column, &second = scales.b.first_column;
  if (constant_of(first) ? constant_of(first) != constant_of(second)
                         : tracing().get(first) != tracing().get(second))
    reject("start_mma: a's and b's scales must be the same columns of their matrices");
}

void start(mlir::Value a, mlir::Value a_column, const Shape& left, DType type, const Tensor& b,
           const TensorMemory& acc, const ProductOptions& options) {
  Trace& trace = tracing();
  const Shape right = tile_shape(b, "start_mma");
  if (left.size() != 2 || right.size() != 2 || left[1] != right[0] ||
      acc.shape != Shape{left[0], right[1] * (acc.pair ? 2 : 1)})
    reject("start_mma: [{}] by [{}] does not give {}[{}]", fmt::join(left, ","),
           fmt::join(right, ","), acc.pair ? "a pair's " : "", fmt::join(acc.shape, ","));
  const bool integers = is_integer(type) && !options.scales;
  if (integers)
    require_feature(&Target::tensor_memory_integers, "integer products in tensor memory");
  if (b.dtype() != type || acc.dtype != (integers ? i32 : f32) ||
      (options.scales ? type != u8 : !tensor_memory_atom(target(), type, 128, 16, 4)))
    reject("start_mma: tensor cores do not sum {} by {} in {}", name_of(type), name_of(b.dtype()),
           name_of(acc.dtype));
  if (left[1] * size_of(type) % 32 != 0 || right[1] % 8 != 0 || (acc.pair && right[1] > 128))
    reject("start_mma: K must be a multiple of 32 bytes and N of 8, and a pair's N at most 256");
  if (integers && acc.pair && acc.shape[1] % 32 != 0)
    reject("start_mma: with integers, a pair's N must be a multiple of 32, not {}", acc.shape[1]);
  llvm::SmallVector<mlir::Value> scales;
  ScaledTypes formats{name_of(type)};
  if (options.scales) {
    check_scales(*options.scales, left, acc);
    formats = types_of(options.scales->format);
    scales = trace.get(Values{options.scales->a.allocation, options.scales->b.allocation});
  }
  const mlir::Value window = select(b, "start_mma").window, column = first_cell(acc);
  trace.emit<ir::TmemMmaOp>(a, window, trace.get(acc.allocation), column, a_column,
                            trace.get(as_condition(options.keep, "keep")), scales, formats.element,
                            formats.element, formats.scale, formats.group);
}

void require_shared(const Tensor& operand) {
  if (!operand.state().is_shared() || !operand.state().is_box() || operand.state().peer.defined())
    reject("start_mma: an operand must be in this block's shared memory");
}

}  // namespace

TensorMemory TensorMemory::columns(const Operand& begin, int64_t count) const {
  Trace::at(begin.where);
  const std::optional<int64_t> known = constant_of(begin);
  if (count < 1 || count * size_of(dtype) % 16 != 0 || known.value_or(0) < 0 ||
      known.value_or(0) + count > shape[1])
    reject("columns: {} of them, a multiple of 16 bytes, must lie within the {}", count, shape[1]);
  const Value step = as_index(begin, "columns");
  return {allocation,
          constant_of(first_column) == 0 ? step : first_column + step,
          {shape[0], count},
          dtype,
          pair};
}

TensorMemory tensor_memory(const Shape& shape, DType type, TensorMemoryOptions options,
                           Location where) {
  Trace& trace = Trace::in_launch(where, "tensor memory");
  require_feature(&Target::tensor_memory, "tensor memory");
  if (shape.size() != 2 || shape[0] < 1 || shape[0] > 8192 ||
      shape[0] % (options.pair ? 128 : 64) != 0 || shape[1] < 1 || shape[1] > 8192 ||
      type == boolean || size_of(type) > cell_bytes || shape[1] * size_of(type) % 16 != 0)
    reject(
        "tensor_memory: {}[{}] is not a multiple of {} rows of 16 bytes or more, of numbers of up "
        "to 32 bits",
        name_of(type), fmt::join(shape, ","), options.pair ? 128 : 64);
  if (options.pair && cluster_size() % 2 != 0)
    reject("tensor_memory: a pair needs a cluster of an even size");
  auto op = trace.emit<ir::TmemAllocOp>(trace.builder.getType<ir::TmemType>(), options.name,
                                        shape[0], shape[1] * size_of(type) / cell_bytes,
                                        options.pair, false, mlir::IntegerAttr());
  return {trace.wrap(op, boolean), cast(0, i32), shape, type, options.pair};
}

Tensor make_tensor(const TensorMemory& matrix) {
  TensorState view{.dtype = matrix.dtype,
                   .memory = Memory::tensor_memory,
                   .matrix = std::make_shared<const TensorMemory>(matrix),
                   .layout = make_identity_layout(IntTuple::of(matrix.shape))};
  // An address has the lane in its upper half.
  const int64_t strides[] = {(1 << 16) * cell_bytes / size_of(matrix.dtype), 1};
  for (const int axis : {0, 1}) {
    view.axes.push_back(Axis::whole(matrix.shape[axis], {}, axis));
    view.axes.back().storage = Layout(matrix.shape[axis], strides[axis]);
  }
  return make_view(view);
}

Value load(const TensorMemory& source, Location where) {
  Trace::in_launch(where, "load");
  return load_columns(source, nullptr);
}

void store(const TensorMemory& destination, const Operand& value) {
  Trace::in_launch(value.where, "store");
  store_columns(destination, value, nullptr);
}

Value detail::load_columns(const TensorMemory& source, const ThreadValueLayout* wanted) {
  Trace& trace = tracing();
  const ir::ThreadsAttr layout = layout_for(source, wanted);
  const mlir::Value column = first_cell(source);
  return trace.wrap(trace.emit<ir::TmemLoadOp>(trace.type_of(source.dtype, source.shape),
                                               trace.get(source.allocation), column, layout),
                    source.dtype);
}

void detail::store_columns(const TensorMemory& destination, const Value& value,
                           const ThreadValueLayout* wanted) {
  Trace& trace = tracing();
  const ir::ThreadsAttr layout = layout_for(destination, wanted);
  const mlir::Value tile = trace.get(
      broadcast_to(converted_safely(value, destination.dtype, "store"), destination.shape));
  const mlir::Value column = first_cell(destination);
  trace.emit<ir::TmemStoreOp>(tile, trace.get(destination.allocation), column, layout);
}

ScaledTypes detail::types_of(BlockFormat format) {
  constexpr std::string_view elements[] = {"e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "e2m1"};
  const bool nvidia = format == BlockFormat::nvfp4;
  return {elements[static_cast<int>(format)], nvidia ? "ue4m3" : "ue8m0", nvidia ? 16 : 32};
}

// Every quarter of the lanes gets all rows: 32 to a column, and four scales to a cell.
Value detail::scale_cells(const Tensor& scales) {
  const Shape given = tile_shape(scales, "store_scales"), shape{128, given[0] * given[1] / 128};
  const int64_t bands = given[0] / 32;
  const Value column = iota(shape, 1), row = column % bands * 32 + iota(shape, 0) % 32;
  Value cells = zeros(shape, u32);
  for (int byte = 0; byte < 4; ++byte)
    cells = cells | cast(gather(scales.view(u8), {row, column / bands * 4 + byte}), u32)
                        << 8 * byte;
  return cells;
}

void store_scales(const TensorMemory& destination, const Tensor& scales, Location where) {
  Trace::in_launch(where, "store_scales");
  const Shape shape = tile_shape(scales, "store_scales");
  if (shape.size() != 2 || size_of(scales.dtype()) != 1 || shape[0] % 128 != 0 ||
      shape[1] % 4 != 0 || destination.dtype != u32 ||
      destination.shape != Shape{128, shape[0] * shape[1] / 128})
    reject("store_scales: {} is not bytes [128 a, 4 b] for a u32[128, 4 a b]", to_string(scales));
  store(destination, scale_cells(scales));
}

void start_mma(const Tensor& a, const Tensor& b, const TensorMemory& acc,
               const ProductOptions& options, Location where) {
  Trace& trace = Trace::in_launch(where, "start_mma");
  require_shared(a);
  require_shared(b);
  const mlir::Value window = select(a, "start_mma").window;
  // A has no column in shared memory, so that operand gives the scales' instead.
  const mlir::Value column =
      options.scales ? first_cell(options.scales->a) : trace.get(cast(0, i32));
  start(window, column, tile_shape(a, "start_mma"), a.dtype(), b, acc, options);
}

void start_mma(const TensorMemory& a, const Tensor& b, const TensorMemory& acc,
               const ProductOptions& options, Location where) {
  Trace& trace = Trace::in_launch(where, "start_mma");
  require_shared(b);
  if (options.scales) reject("start_mma: block-scaled operands must be in shared memory");
  start(trace.get(a.allocation), first_cell(a), a.shape, a.dtype, b, acc, options);
}

void arrive_after_products(const Barrier& barrier, const Value& blocks, Location where) {
  Trace& trace = Trace::in_launch(where, "arrive_after_products");
  require_feature(&Target::tensor_memory, "tensor memory");
  const mlir::Value index = trace.get(cast(as_index(barrier.index(), "a barrier's index"), i32));
  const mlir::Value mask =
      blocks.defined() ? trace.get(cast(as_index(blocks, "blocks"), i32)) : nullptr;
  trace.emit<ir::TmemCommitOp>(trace.get(barrier.group()), index, mask);
}

}  // namespace kiln
