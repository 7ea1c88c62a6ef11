#pragma once

#include "algebra.h"

// What the algebra's sources share: the primitives bare, and the wrapper that explains a refusal.
namespace kiln::detail {

Layout compose(const Layout& a, const Layout& b);
Layout divide(const Layout& layout, const Layout& tile);
Layout complement_in(const Layout& layout, const IntTuple& size);
/// Refuses at once if `condition` is the constant 0, and leaves a run-time one to the call.
void insist(const Int& condition, const std::function<std::string()>& cause);

/// Describes the operation that this thread is in, for the checks that it leaves to the call.
std::function<std::string()>& operation_in_progress();

/// Puts the operation and its operands in front of any refusal by `compute`, now or at a call.
template <class Compute, class... Operands>
auto explained(const char* operation, Compute compute, const Operands&... operands) {
  const auto describe = [&] {
    std::string list;
    ((list += (list.empty() ? "" : ", ") + to_string(operands)), ...);
    return operation + ("(" + list + "): ");
  };
  struct Scope {
    std::function<std::string()> outer;
    ~Scope() { operation_in_progress().swap(outer); }
  } scope{std::ref(describe)};
  operation_in_progress().swap(scope.outer);
  try {
    return compute();
  } catch (const LayoutError& error) {
    std::source_location where;
    (
        [&](const auto& operand) {
          if constexpr (requires { operand.where; }) where = operand.where;
        }(operands),
        ...);
    throw LayoutError(describe() + error.what(), where);
  }
}

}  // namespace kiln::detail
