#pragma once

#include <optional>

#include "compiler/ir/dialect.h"
#include "dsl/core/value.h"
#include "llvm/ADT/MapVector.h"

namespace kiln::detail {

enum class ScopeKind : uint8_t {
  program,
  launch,
  role,
  function,  ///< A combiner, or the body of `after`.
  range,
  loop,
  when,
  rest,  ///< What follows a `leave_if` in its region.
};

/// The nest of regions being traced. It turns assignments to `Var`s into the regions' results.
class Scopes {
 public:
  explicit Scopes(Trace& trace) : trace_(trace) {}

  // Each `open` gives an id. Ids rise, across all of a thread's traces.
  /// For a region that has no results, and whose operation exists.
  int open_plain(ScopeKind kind, mlir::Block& block);
  /// Takes what `counting_loop` gives.
  int open_range(const Values& counting);
  int open_loop();
  /// These two give -1 if the body can never run.
  int open_when(const Value& condition);
  int open_otherwise();
  void close(int id);
  void leave_if(const Value& condition);

  /// Of the innermost range.
  Value index() const;
  /// Equal for two tracings of a loop's body that made the same operations.
  size_t fingerprint(int id) const;

  int declare(mlir::Value initial, DType dtype);
  Value read(int variable);
  void write(int variable, mlir::Value value);
  std::pair<mlir::Type, DType> type_of(int variable) const;

  int owner_of(mlir::Value value) const;
  void check_visible(int id) const;
  bool is_outside_role(int id) const;
  ScopeKind innermost() const { return open_.back().kind; }
  bool is_in_loop() const;
  bool is_in_when() const;
  ir::RoleOp role() const;
  /// The innermost region that may run other than once; 0 if there is none.
  int conditional_id() const;

 private:
  struct Variable {
    mlir::Value current;
    DType dtype;
    int scope;
    bool assigned_in_role = false;
  };
  /// A variable that a region has read or written.
  struct Use {
    mlir::Value before, on_entry;
  };
  struct LastWhen {
    Value condition;
    mlir::scf::IfOp op;  ///< Null once something has followed it.
    llvm::SmallVector<int> variables;
  };
  struct Scope {
    ScopeKind kind;
    int id;
    mlir::Block* block;
    mlir::Location location;
    Values operands;  ///< A condition, or the bounds of a loop that counts upward.
    Value index;
    llvm::MapVector<int, Use> uses;
    int left = -1;  ///< A loop's variable that says that `leave_if` has left it.
    bool may_leave = false;
    std::optional<LastWhen> last_when, then_branch;
  };

  Scope& push(ScopeKind kind, Values operands);
  Variable& use(int variable);
  Scope& innermost_loop();
  void skip_rest_if_left();
  void close_innermost();
  void close_loop(Scope& scope);
  void close_when(Scope& scope);

  Trace& trace_;
  std::vector<Scope> open_;
  std::vector<Variable> variables_;
  llvm::DenseMap<int, mlir::Location> closed_;
};

}  // namespace kiln::detail
