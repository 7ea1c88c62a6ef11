#pragma once

#include <map>
#include <memory>
#include <optional>

#include "compiler/analysis/integers.h"
#include "dsl/core/control.h"
#include "dsl/fragments.h"
#include "dsl/gradient.h"
#include "dsl/trace/call.h"
#include "dsl/trace/scopes.h"

namespace kiln::detail {

namespace arith = mlir::arith;

/// Throws an `Error` at the author's line: `where`, or the last one seen if that is the library's.
[[noreturn]] void refuse_at(Location where, const std::string& message);
template <class First, class... Rest>
[[noreturn]] void refuse_at(Location where, fmt::format_string<First, Rest...> format,
                            First&& first, Rest&&... rest) {
  refuse_at(where, fmt::format(format, std::forward<First>(first), std::forward<Rest>(rest)...));
}

/// A C++ number that has not met a type yet.
struct Literal {
  DType kind = i64;  ///< boolean, i64 or f64.
  int64_t integer = 0;
  double real = 0;
};

/// What the launch being traced has declared so far.
struct LaunchState {
  ir::LaunchOp op;
  Values grid;
  bool folded = false;  ///< The whole grid runs along x.
  bool authors_warps = false;
  bool has_thread_values = false;
  std::optional<Tensor> grid_barrier;
  llvm::DenseSet<mlir::Value> thread_indices;  ///< What `thread()` has given.
};

/// The program that one run of a kernel's function builds. Each thread has at most one at a time.
class Trace {
 public:
  Trace(mlir::MLIRContext& context, const TraceOptions& options);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  static Trace* active();
  /// The active trace, whose next operations come from `where`.
  static Trace& at(Location where);
  /// Likewise for `what`, which happens on the GPU.
  static Trace& in_launch(Location where, std::string_view what);

  static std::optional<Literal> literal(const Value& value);
  /// The IR of a value, which must be visible here. A literal gets its default type.
  mlir::Value get(const Value& value);
  llvm::SmallVector<mlir::Value> get(const Values& values);
  /// The IR where it stands, only to look at.
  mlir::Value peek(const Value& value) { return record(value).ir; }
  DType dtype_of(const Value& value) { return record(value).dtype; }
  Value wrap(mlir::Value value, DType dtype);
  /// The layout that the author gave this tile, or null.
  std::shared_ptr<const ThreadValueLayout>& layout_of(const Value& value) {
    return record(value).layout;
  }

  mlir::Type type_of(DType dtype, const Shape& shape = {});
  mlir::Value constant(mlir::TypedAttr value);
  /// Whether the launch plan computes `value`.
  bool is_host(mlir::Value value) const { return host_.contains(value); }

  template <class Op, class... Arguments>
  Op emit(Arguments&&... arguments) {
    return Op::create(builder, location, std::forward<Arguments>(arguments)...);
  }
  /// Adds to the host program, before the launch being traced.
  template <class Op, class... Arguments>
  Op emit_on_host(Arguments&&... arguments) {
    mlir::OpBuilder host = host_builder();
    Op op = Op::create(host, location, std::forward<Arguments>(arguments)...);
    host_.insert_range(op->getResults());
    return op;
  }
  /// An operation with no effects. On scalars it is folded, and left to the host if that can be.
  template <class Op, class... Arguments>
  mlir::Value compute(Arguments&&... arguments) {
    mlir::OpBuilder detached(builder.getContext());
    return place(Op::create(detached, location, std::forward<Arguments>(arguments)...));
  }

  /// For destructors, which must not throw: the next operation, or `finish`, throws instead.
  void mark_failed(Location where, const std::string& message);
  /// Gives up the finished program.
  mlir::OwningOpRef<mlir::ModuleOp> finish();

  const TraceOptions options;
  mlir::OpBuilder builder;
  mlir::Location location;
  ir::ProgramOp program;
  std::optional<LaunchState> launch;
  int launch_count = 0;
  const uint64_t serial;
  Scopes scopes;
  TracedCall call;

  /// How a gradient passes through a mark; see gradient.cpp. With no inputs, none does.
  struct Mark {
    static constexpr llvm::StringLiteral attribute = "kiln.mark";

    Values inputs;
    GradientRule rule;
    bool is_custom = false;
  };
  llvm::DenseMap<mlir::Operation*, Mark> marks;
  int open_tapes = 0;  ///< How many calls of `vjp` are tracing their function.

 private:
  struct Record {
    mlir::Value ir;
    DType dtype;
    int scope;
    std::shared_ptr<const ThreadValueLayout> layout;
  };

  friend void refuse_at(Location, const std::string&);
  void move_to(Location where);
  Record& record(const Value& value);
  mlir::OpBuilder host_builder();
  mlir::Value place(mlir::Operation* op);
  void wrap_operands(mlir::Operation* op);
  mlir::Value folded(mlir::Operation* op);
  mlir::Value repeated_here(mlir::Value value);

  mlir::OwningOpRef<mlir::ModuleOp> module_;
  std::vector<Record> records_;
  llvm::DenseSet<mlir::Value> host_;
  llvm::DenseMap<mlir::Attribute, mlir::Value> constants_;
  std::multimap<size_t, mlir::Operation*> host_operations_;  // By hash, to make each one once.
  llvm::DenseMap<const char*, mlir::StringAttr> files_;      // Null for the library's own.
  std::string failure_;
  Trace* outer_;
};

}  // namespace kiln::detail
