#pragma once

#include <memory>
#include <optional>

#include "core/reduce.h"
#include "gradient.h"

namespace kiln::detail {

/// A function of one row, as operations that can be repeated on chunks of any shape. A launcher
/// reduces the row once for each level, and recomputes whatever a pass needs:
///
///   x * rsqrt(mean(x * x))     level 0: x, x * x     level 1: the mean, its root, the product
struct KILN_API RowGraph {
  enum class Kind : uint8_t {
    input,
    column,  ///< Each element's index in the row.
    // These `apply`. The last four are what sums are rearranged through.
    map,
    select,
    add,
    subtract,
    negate,
    multiply,
    // These reduce their first operand.
    sum,
    reduce,  ///< With `combine`, from the second operand.
    mean,
    variance,
    covariance,  ///< With the second operand.
    top,
    total,  ///< These two are a `Normalizer`.
    pick,   ///< At the second operand. The third is the same, as a sum.
  };
  struct Node {
    Kind kind = Kind::map;
    std::vector<int> operands;  ///< Earlier nodes.
    bool varies = false;        ///< Along the row.
    int level = 0;
    std::function<Value(const Values&)> apply;
    Combiner combine;
    MathOptions math;
  };
  struct Input {
    std::optional<DType> type;  ///< Without one, the function gets an undefined value.
    bool is_row = true;         ///< Or else the function gets a scalar.
    bool varies = true;
  };
  struct Result {
    int node = -1;  ///< -1 for an undefined value.
    DType type = f32;
    bool is_row = true;
  };
  /// A `check` of one condition for each row. Its first operand is that.
  struct Check {
    std::vector<int> operands;
    std::function<void(const Values&)> apply;
  };

  /// Node i is input i. With `gradients`, which has one for each of the function's results and
  /// whose nodes come next, the results begin with the inputs' gradients.
  RowGraph(const TileFunction& function, const std::vector<Input>& inputs,
           const std::vector<Input>& gradients, const Value& length, Location where);

  static bool reduces(Kind kind) { return kind >= Kind::sum; }

  std::vector<Node> nodes;
  std::vector<Result> results;
  std::vector<Check> checks;
  std::shared_ptr<void> operations;  ///< What the nodes copy.
};

}  // namespace kiln::detail
