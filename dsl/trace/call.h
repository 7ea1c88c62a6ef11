#pragma once

#include <optional>
#include <span>

#include "compiler/codegen/plan.h"
#include "compiler/targets/target.h"
#include "dsl/core/tensor.h"

namespace kiln::detail {

class TileLayouts;

struct TraceOptions {
  std::string_view name;
  Location where;
  const Target* target = nullptr;
  std::span<const Parameter> parameters;
  std::span<const Argument> arguments;
  DType index_type = i32;
  bool trace_loops_twice = false;
  /// Answers for the first `choose`s, in place of the call's own.
  std::vector<bool> forced;
  bool portable = false;                                ///< As in `Request`.
  const std::vector<int64_t>* fixed_lengths = nullptr;  ///< Likewise.
  bool checks_call = false;                             ///< Likewise.
  bool every_size = false;                              ///< Likewise.
  TileLayouts* layouts = nullptr;
};

/// Thrown to start the trace again with 64-bit indices.
struct NeedsWideIndices {};

/// The call that a trace is for: its arguments as values, and the decisions that they lead to.
class TracedCall {
 public:
  explicit TracedCall(Trace& trace);

  std::optional<Tensor> tensor(int index);
  /// `otherwise` is for a call that leaves it out.
  Value scalar(int index, const Argument& otherwise);
  const Argument& constant(int index) const { return arguments_[index]; }
  Tensor add_output(const Values& shape, DType type, bool in_place);
  Tensor add_workspace(const Values& shape, DType type, bool zeroed);
  void note_written(int argument);
  /// A line that lists the call's tensors, for an error.
  std::string describe_inputs() const;

  /// Whether the arguments alone give `value`, so that it can be chosen on.
  bool can_decide(const Value& value);
  int64_t evaluate(const Value& value);
  /// The condition's value, guarded. Export also traces the other answer of a `choice`.
  bool decide(const Value& condition, bool choice);
  /// True only if the condition can be decided, and holds.
  bool holds(const Value& condition) { return can_decide(condition) && decide(condition, false); }
  /// TMA's coordinates have 32 bits, also where indices have 64.
  void note_extent(const Value& extent);

  struct Output {
    Tensor tensor;
    mlir::Location declared_at;
  };
  std::vector<Output> outputs;
  std::vector<ArgumentType> signature;
  /// The answer of each `choose` that could have gone either way.
  std::vector<bool> choices;

 private:
  struct Interval {
    int64_t low = std::numeric_limits<int64_t>::min(), high = std::numeric_limits<int64_t>::max();
  };

  Tensor describe_tensor(int index, const Values& shape, int resource);
  Value fact(ir::Field field, int index, int axis, DType type, int64_t multiple);
  std::optional<bool> implied(mlir::Value condition) const;
  void learn(mlir::Value condition, bool answer);

  Trace& trace_;
  std::vector<Argument> arguments_;
  std::vector<Expr> expression_list_;
  ir::Expressions expressions_{expression_list_};
  llvm::DenseMap<mlir::Value, Interval> known_;  // What the guards so far say.
  llvm::DenseMap<mlir::Value, bool> from_arguments_;
  int workspaces_ = 0;
};

/// Of the tensors that `tensor_at` makes, which may all overlap.
inline constexpr int addressed_resource = max_arguments + max_workspaces;

/// Which tensors may share memory: an output that works in place and the inputs of its type, and
/// those that `tensor_at` makes and any whose address was taken.
void unite_resources(ir::ProgramOp program, std::span<const ArgumentType> signature);

}  // namespace kiln::detail
