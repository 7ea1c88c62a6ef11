#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/internal/memo.h"
#include "runtime/plan.h"

namespace kiln::detail {

/// What must be known before an expression has a value. Each stage includes those before it.
enum class Stage : uint8_t { arguments, device, workspace };

/// The value of each of a plan's expressions.
using Values = std::array<int64_t, max_expressions>;

/// What expressions read. A stage needs only its own members.
struct Environment {
  const Parameter* parameters = nullptr;
  const Argument* arguments = nullptr;  ///< Tensors are canonical.
  int sm_count = 0;
  const int* resident_blocks = nullptr;
  const int64_t* workspaces = nullptr;
};

/// How many of a, b and c are expressions.
int operand_count(Expr::Op op);
std::vector<Stage> stages_of(std::span<const Expr> expressions);

/// A valid plan's expressions, sorted by stage.
class Evaluator {
 public:
  explicit Evaluator(const Plan& plan);

  /// Earlier stages must have been run on `values`. It sets those that the plan's other members
  /// name, and may leave out the steps towards them.
  void run(Stage stage, const Environment& environment, Values& values) const;

 private:
  struct Step {
    Expr expression;
    ExprId result;
  };

  static void run(const std::vector<Step>& steps, const Environment& environment, Values& values);
  /// The values that no address affects: computed, or from a recent call with the same sizes.
  void compute_from_sizes(const Environment& environment, Values& values) const;
  bool recall_sizes(const Environment& environment, Values& values) const;

  std::vector<int64_t> constants_;  // In place, with gaps for the rest.
  std::vector<Step> sizes_,
      from_sizes_;  // What the first stage reads, and computes, without addresses.
  std::array<std::vector<Step>, 3> steps_;  // The rest.
  // For a plan with a costly heuristic. An entry has the values of `remembered_`: the sizes, and
  // what is wanted of all that follows from them.
  std::optional<Memo<std::vector<int64_t>, 16>> recent_;
  std::vector<ExprId> remembered_;
};

}  // namespace kiln::detail
