#include "dsl/trace/trace.h"

#include <atomic>
#include <filesystem>

#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "runtime/error.h"

namespace kiln::detail {

namespace {

constexpr size_t max_values = 1'000'000;

thread_local Trace* active_trace = nullptr;

uint64_t next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

bool is_library_file(const std::filesystem::path& file) {
  constexpr std::string_view own = __FILE__, root = own.substr(0, own.rfind("dsl/trace/"));
  const std::string path = file.lexically_normal();
  const auto is_under = [&](const std::string& folder) {
    return path.starts_with(std::string(root) + folder) ||
           path.find("kiln/" + folder) != std::string::npos;
  };
  return path.empty() || is_under("dsl/") || is_under("compiler/");
}

}  // namespace

void refuse_at(Location where, const std::string& message) {
  if (!active_trace)
    throw Error(fmt::format("{}:{}: {}", where.file_name(), where.line(), message));
  active_trace->move_to(where);
  ir::fail(active_trace->location, message);
}

Trace::Trace(mlir::MLIRContext& context, const TraceOptions& given)
    : options(given),
      builder(&context),
      location(builder.getUnknownLoc()),
      serial(next_serial()),
      scopes(*this),
      call(*this),
      module_(mlir::ModuleOp::create(location)),
      outer_(std::exchange(active_trace, this)) {
  move_to(options.where);
  builder.setInsertionPointToEnd(module_->getBody());
  program = emit<ir::ProgramOp>(options.name, options.target->name);
  if (options.index_type == i64) program->setAttr(ir::short_axes_attribute, builder.getUnitAttr());
  scopes.open_plain(ScopeKind::program, program.getRegion().emplaceBlock());
}

Trace::~Trace() { active_trace = outer_; }

Trace* Trace::active() { return active_trace; }

void Trace::move_to(Location where) {
  auto [file, is_new] = files_.try_emplace(where.file_name());
  if (is_new && !is_library_file(where.file_name())) {
    const std::filesystem::path path = where.file_name();
    file->second = builder.getStringAttr(
        (options.portable && path.is_absolute() ? path.filename() : path).native());
  }
  // Compilers disagree on columns, and the cache's key includes locations.
  if (file->second) location = mlir::FileLineColLoc::get(file->second, where.line(), 0);
}

Trace& Trace::at(Location where) {
  if (!active_trace)
    refuse_at(where, "this works only in a kernel's function, while jit traces it");
  if (!active_trace->failure_.empty()) throw Error(active_trace->failure_);
  active_trace->move_to(where);
  return *active_trace;
}

Trace& Trace::in_launch(Location where, std::string_view what) {
  Trace& trace = at(where);
  if (!trace.launch) refuse_at(where, "{} runs on the GPU, so it belongs inside a launch", what);
  return trace;
}

std::optional<Literal> Trace::literal(const Value& value) {
  using enum Value::Kind;
  if (value.kind_ == none || value.kind_ == traced) return std::nullopt;
  return Literal{value.kind_ == flag   ? boolean
                 : value.kind_ == real ? f64
                                       : i64,
                 value.integer_, value.real_};
}

Trace::Record& Trace::record(const Value& value) {
  if (!value.defined()) ir::fail(location, "this uses a Value that was never given one");
  if (value.trace_ != serial)
    ir::fail(location,
             "this uses a Value from another kernel, or from an earlier trace of this one");
  Record& found = records_[value.integer_];
  scopes.check_visible(found.scope);
  return found;
}

mlir::Value Trace::get(const Value& value) {
  if (literal(value)) return get(cast(value, value.dtype()));
  const Record& found = record(value);
  if (ir::is_tile(found.ir) && scopes.is_outside_role(found.scope))
    ir::fail(location,
             "a role cannot use a tile from outside it, which other threads hold\n"
             "  make the tile inside the role, or pass it through shared memory");
  return repeated_here(found.ir);
}

llvm::SmallVector<mlir::Value> Trace::get(const Values& values) {
  return llvm::map_to_vector(values, [&](const Value& value) { return get(value); });
}

/// Arithmetic outside launches that the host cannot do happens where a launch uses it.
mlir::Value Trace::repeated_here(mlir::Value value) {
  mlir::Operation* op = value.getDefiningOp();
  if (!launch || !op || op->getParentOp() != program || is_host(value) ||
      op->hasTrait<mlir::OpTrait::ConstantLike>())
    return value;
  mlir::IRMapping copies;
  const std::function<void(mlir::Value)> copy = [&](mlir::Value needed) {
    if (is_host(needed) || copies.contains(needed)) return;
    for (const mlir::Value operand : needed.getDefiningOp()->getOperands()) copy(operand);
    builder.clone(*needed.getDefiningOp(), copies);
  };
  copy(value);
  return copies.lookup(value);
}

Value Trace::wrap(mlir::Value value, DType dtype) {
  if (records_.size() == max_values)
    ir::fail(location, fmt::format("the kernel has more than {} operations\n"
                                   "  a C++ loop is unrolled; `range` makes a loop on the GPU",
                                   max_values));
  Value result;
  result.kind_ = Value::Kind::traced;
  result.integer_ = std::ssize(records_);
  result.trace_ = serial;
  records_.push_back({value, dtype, scopes.owner_of(value)});
  return result;
}

mlir::Type Trace::type_of(DType dtype, const Shape& shape) {
  mlir::Type element = builder.getIntegerType(dtype == boolean ? 1 : 8 * size_of(dtype));
  if (dtype == e4m3) element = builder.getType<mlir::Float8E4M3FNType>();
  if (dtype == e5m2) element = builder.getType<mlir::Float8E5M2Type>();
  if (dtype == f16) element = builder.getF16Type();
  if (dtype == bf16) element = builder.getBF16Type();
  if (dtype == f32 || dtype == tf32) element = builder.getF32Type();
  if (dtype == f64) element = builder.getF64Type();
  if (shape.empty()) return element;
  if (!launch) ir::fail(location, "tiles exist only inside a launch");
  double count = 1;
  for (const int64_t extent : shape) count *= extent < 1 ? infinity : static_cast<double>(extent);
  if (count > max_tile_elements || std::ssize(shape) > max_tile_rank)
    ir::fail(location,
             fmt::format("a tile of [{}] is past the limits: {} axes, extents from 1, and "
                         "{} elements",
                         fmt::join(shape, ","), max_tile_rank, max_tile_elements));
  return mlir::RankedTensorType::get(shape, element);
}

mlir::Value Trace::constant(mlir::TypedAttr value) {
  mlir::Value& made = constants_[value];
  if (made) return made;
  mlir::OpBuilder first = mlir::OpBuilder::atBlockBegin(program.getBody());
  made = arith::ConstantOp::create(first, program.getLoc(), value);
  if (llvm::isa<mlir::IntegerAttr>(value)) host_.insert(made);
  return made;
}

mlir::OpBuilder Trace::host_builder() {
  return launch ? mlir::OpBuilder(launch->op) : mlir::OpBuilder::atBlockEnd(program.getBody());
}

mlir::Value Trace::folded(mlir::Operation* op) {
  // MLIR would cancel (a * b) / b, but in a launch the product may have wrapped.
  if (launch && llvm::isa<arith::DivSIOp>(op) && op->getOperand(0).getDefiningOp<arith::MulIOp>() &&
      op->getResult(0).getType().isInteger(64))
    return {};
  llvm::SmallVector<mlir::OpFoldResult> results;
  // A fold in place, such as moving a constant to the right, may allow another.
  while (results.empty())
    if (failed(op->fold(results))) return {};
  const auto is_uniform = [&](mlir::Value value) {
    return value.getParentBlock() == program.getBody();
  };
  auto value = llvm::dyn_cast<mlir::Value>(results.front());
  // `thread() * 0` must stay a thread's own value.
  if (launch && launch->has_thread_values && (!value || is_uniform(value)) &&
      !llvm::all_of(op->getOperands(), is_uniform) &&
      !(llvm::isa<arith::SelectOp>(op) && is_uniform(op->getOperand(0))))
    return {};
  if (value) return value == op->getResult(0) ? mlir::Value() : value;
  auto number = llvm::dyn_cast<mlir::TypedAttr>(llvm::cast<mlir::Attribute>(results.front()));
  return number ? constant(number) : mlir::Value();
}

/// The host does i32 arithmetic in 64 bits, but in a launch integers wrap, wherever they are
/// computed. That shows only in operations that look at more than their operands' low bits.
void Trace::wrap_operands(mlir::Operation* op) {
  if (!llvm::isa<arith::DivSIOp, arith::RemSIOp, arith::ShLIOp, arith::ShRSIOp, arith::MinSIOp,
                 arith::MaxSIOp, arith::CmpIOp, arith::ExtSIOp>(op) ||
      !llvm::all_of(op->getOperands(), [&](mlir::Value operand) { return is_host(operand); }))
    return;
  for (mlir::OpOperand& operand : op->getOpOperands())
    if (operand.get().getType().isInteger(32) &&
        !ir::host_facts_of(operand.get()).fits(operand.get().getType()))
      operand.set(compute<ir::WrapOp>(operand.get().getType(), operand.get()));
}

mlir::Value Trace::place(mlir::Operation* op) {
  const mlir::Value result = op->getResult(0);
  if (ir::is_tile(result)) return builder.insert(op)->getResult(0);
  if (launch) wrap_operands(op);
  if (const mlir::Value simpler = folded(op)) {
    op->erase();
    return simpler;
  }
  if (!ir::is_host_operation(op) ||
      !llvm::all_of(op->getOperands(), [&](mlir::Value operand) { return is_host(operand); }))
    return builder.insert(op)->getResult(0);

  using Equivalence = mlir::OperationEquivalence;
  const size_t hash = Equivalence::computeHash(
      op, Equivalence::directHashValue, Equivalence::ignoreHashValue, Equivalence::IgnoreLocations);
  for (const auto& [key, earlier] : llvm::make_range(host_operations_.equal_range(hash))) {
    if (!Equivalence::isEquivalentTo(op, earlier, Equivalence::IgnoreLocations)) continue;
    op->erase();
    return earlier->getResult(0);
  }
  host_operations_.emplace(hash, host_builder().insert(op));
  host_.insert(result);
  return result;
}

void Trace::mark_failed(Location where, const std::string& message) {
  move_to(where);
  if (failure_.empty()) failure_ = ir::describe(location) + ": " + message;
}

mlir::OwningOpRef<mlir::ModuleOp> Trace::finish() {
  if (!failure_.empty()) throw Error(failure_);
  if (!marks.empty())
    program.walk([](mlir::UnrealizedConversionCastOp op) {
      if (!op->hasAttr(Mark::attribute)) return;
      op->replaceAllUsesWith(op.getOperands());
      op.erase();
    });
  return std::move(module_);
}

}  // namespace kiln::detail
