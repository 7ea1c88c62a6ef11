// A region's results are known only at its end, so its body is traced inside a placeholder, and a
// loop gets an argument for a variable when the body first uses it.

#include "dsl/core/math.h"
#include "dsl/trace/operands.h"

namespace kiln::detail {

namespace {

namespace scf = mlir::scf;
using IrValues = llvm::SmallVector<mlir::Value>;

constexpr size_t max_nesting = 64;

thread_local int last_id = 0;

bool is_loop(ScopeKind kind) { return kind == ScopeKind::range || kind == ScopeKind::loop; }

/// Makes `block` all of `region`, ending in a yield of `values`.
void install(mlir::Block* block, mlir::Region& region, mlir::ValueRange values) {
  region.getBlocks().clear();
  region.getBlocks().splice(region.end(), block->getParent()->getBlocks(), block);
  mlir::OpBuilder builder = mlir::OpBuilder::atBlockEnd(block);
  scf::YieldOp::create(builder, region.getLoc(), values);
}

}  // namespace

int Scopes::open_plain(ScopeKind kind, mlir::Block& block) {
  if (open_.size() > max_nesting)
    ir::fail(trace_.location, fmt::format("regions are nested more than {} deep", max_nesting));
  open_.push_back({kind, ++last_id, &block, trace_.location});
  trace_.builder.setInsertionPointToEnd(&block);
  return last_id;
}

Scopes::Scope& Scopes::push(ScopeKind kind, Values operands) {
  auto placeholder = trace_.emit<scf::ExecuteRegionOp>(mlir::TypeRange());
  open_plain(kind, placeholder.getRegion().emplaceBlock());
  open_.back().operands = std::move(operands);
  return open_.back();
}

int Scopes::open_range(const Values& counting) {
  const DType type = counting[0].dtype();
  Scope& scope = push(ScopeKind::range, {counting.begin(), counting.begin() + 3});
  const Value counter =
      trace_.wrap(scope.block->addArgument(trace_.type_of(type), scope.location), type);
  std::construct_at(&scope.index, counting[3] + counter * counting[4]);
  return scope.id;
}

int Scopes::open_loop() { return push(ScopeKind::loop, {}).id; }

int Scopes::open_when(const Value& condition) {
  if (constant_of(condition) != 0) return push(ScopeKind::when, {condition}).id;
  open_.back().last_when.emplace(LastWhen{condition});
  return -1;
}

int Scopes::open_otherwise() {
  if (!open_.back().last_when) ir::fail(trace_.location, "`otherwise` must follow a `when`");
  LastWhen then = *open_.back().last_when;
  open_.back().last_when.reset();
  if (!then.op || then.op != &open_.back().block->back()) return open_when(!then.condition);
  for (auto [variable, before] : llvm::zip(then.variables, then.op.elseYield().getOperands()))
    variables_[variable].current = before;
  Scope& scope = push(ScopeKind::when, {then.condition});
  scope.then_branch.emplace(then);
  for (const int variable : then.variables) use(variable);
  return scope.id;
}

void Scopes::close(int id) {
  while (open_.back().id != id) close_innermost();
  const bool may_leave = open_.back().may_leave && open_.back().kind == ScopeKind::when;
  close_innermost();
  if (may_leave) skip_rest_if_left();
}

void Scopes::close_innermost() {
  Scope scope = std::move(open_.back());
  open_.pop_back();
  closed_.try_emplace(scope.id, scope.location);
  trace_.builder.setInsertionPointToEnd(open_.back().block);
  const mlir::Location last = std::exchange(trace_.location, scope.location);
  mlir::Operation* owner = scope.block->getParentOp();
  if (is_loop(scope.kind)) {
    close_loop(scope);
  } else if (scope.kind == ScopeKind::when || scope.kind == ScopeKind::rest) {
    close_when(scope);
  } else {
    for (auto& [index, use] : scope.uses) {
      Variable& variable = variables_[index];
      if (variable.current == use.before) continue;
      if (scope.kind != ScopeKind::role)
        ir::fail(scope.location, "a Var from outside cannot be assigned in here");
      variable.current = use.before;
      variable.assigned_in_role = true;
    }
  }
  if (llvm::isa<scf::ExecuteRegionOp>(owner)) owner->erase();
  trace_.location = last;
}

void Scopes::close_loop(Scope& scope) {
  mlir::Block* body = scope.block;
  llvm::SmallVector<int> carried;
  IrValues initial, yielded;
  for (auto& [index, use] : scope.uses) {
    if (variables_[index].current != use.on_entry)
      carried.push_back(index);
    else
      variables_[index].current = use.before;
  }
  for (const int index : carried) {
    initial.push_back(scope.uses[index].before);
    yielded.push_back(variables_[index].current);
  }
  for (auto& [index, use] : scope.uses) {
    if (llvm::is_contained(carried, index)) continue;
    use.on_entry.replaceAllUsesWith(use.before);
    llvm::replace(yielded, use.on_entry, use.before);
    body->eraseArgument(llvm::cast<mlir::BlockArgument>(use.on_entry).getArgNumber());
  }

  const IrValues bounds = trace_.get(scope.operands);
  mlir::Operation* loop = nullptr;
  if (scope.left < 0) {
    if (bounds.empty()) ir::fail(scope.location, "this loop never ends; give it a leave_if");
    loop = trace_.emit<scf::ForOp>(bounds[0], bounds[1], bounds[2], initial);
    loop->setDiscardableAttrs(body->getParentOp()->getDiscardableAttrDictionary());
    install(body, loop->getRegion(0), yielded);
  } else {
    mlir::OpBuilder inside = mlir::OpBuilder::atBlockEnd(body);
    const mlir::Value yes = trace_.get(true);
    if (!bounds.empty()) {
      initial.insert(initial.begin(), bounds[0]);
      yielded.insert(yielded.begin(), arith::AddIOp::create(inside, scope.location,
                                                            body->getArgument(0), bounds[2]));
    }
    initial.push_back(yes);
    yielded.push_back(
        arith::XOrIOp::create(inside, scope.location, variables_[scope.left].current, yes));
    const auto test = [&](mlir::OpBuilder& builder, mlir::Location at, mlir::ValueRange state) {
      mlir::Value go_on = state.back();
      if (!bounds.empty())
        go_on = arith::AndIOp::create(builder, at, go_on,
                                      arith::CmpIOp::create(builder, at, arith::CmpIPredicate::slt,
                                                            state.front(), bounds[1]));
      scf::ConditionOp::create(builder, at, go_on, state.drop_back());
    };
    loop = trace_.emit<scf::WhileOp>(body->getArgumentTypes(), initial, test, nullptr);
    install(body, loop->getRegion(1), yielded);
  }
  for (auto [index, result] : llvm::zip(carried, loop->getResults().take_back(carried.size())))
    variables_[index].current = result;
}

void Scopes::close_when(Scope& scope) {
  const Value& condition = scope.operands.front();
  LastWhen made{condition};
  if (constant_of(condition) == 1) {
    open_.back().block->getOperations().splice(open_.back().block->end(),
                                               scope.block->getOperations());
    open_.back().last_when.emplace(made);
    return;
  }
  IrValues here, elsewhere;
  for (auto& [index, use] : scope.uses) {
    mlir::Value other = use.before;
    if (scope.then_branch)
      for (auto [assigned, value] :
           llvm::zip(scope.then_branch->variables, scope.then_branch->op.thenYield().getOperands()))
        if (assigned == index) other = value;
    if (variables_[index].current == other) continue;
    made.variables.push_back(index);
    here.push_back(variables_[index].current);
    elsewhere.push_back(other);
  }
  made.op =
      trace_.emit<scf::IfOp>(mlir::ValueRange(here).getTypes(), trace_.get(condition), true, true);
  mlir::Block* other = made.op.elseBlock();
  if (scope.then_branch) {
    other = scope.then_branch->op.thenBlock();
    other->getTerminator()->erase();
    install(other, made.op.getThenRegion(), elsewhere);
    install(scope.block, made.op.getElseRegion(), here);
    scope.then_branch->op.erase();
  } else {
    install(scope.block, made.op.getThenRegion(), here);
    mlir::OpBuilder builder = mlir::OpBuilder::atBlockEnd(other);
    scf::YieldOp::create(builder, scope.location, elsewhere);
    open_.back().last_when.emplace(made);
  }
  for (auto [index, result] : llvm::zip(made.variables, made.op.getResults()))
    variables_[index].current = result;
}

Scopes::Scope& Scopes::innermost_loop() {
  for (Scope& scope : llvm::reverse(open_)) {
    if (is_loop(scope.kind)) return scope;
    if (scope.kind < ScopeKind::range) break;
    scope.may_leave = true;
  }
  ir::fail(trace_.location, "leave_if must be inside a `range` or `loop`");
}

void Scopes::leave_if(const Value& condition) {
  Scope& loop = innermost_loop();
  if (loop.left < 0) {
    loop.left = static_cast<int>(variables_.size());
    variables_.push_back({trace_.get(false), boolean, loop.id});
  }
  write(loop.left, trace_.get(condition));
  skip_rest_if_left();
}

void Scopes::skip_rest_if_left() {
  const Value goes_on = !read(innermost_loop().left);
  std::optional<LastWhen> last_when = open_.back().last_when;
  Scope& rest = push(ScopeKind::rest, {goes_on});
  if (last_when) rest.last_when.emplace(LastWhen{last_when->condition});
}

Value Scopes::index() const { return open_.back().index; }

size_t Scopes::fingerprint(int id) const {
  mlir::Block* body =
      llvm::find_if(open_, [&](const Scope& scope) { return scope.id == id; })->block;
  llvm::DenseMap<mlir::Value, size_t> numbers;
  llvm::hash_code hash = 0;
  const auto number = [&](mlir::Value value) {
    if (!body->getParent()->isAncestor(value.getParentRegion())) return mlir::hash_value(value);
    return llvm::hash_code(numbers.try_emplace(value, numbers.size()).first->second);
  };
  body->walk<mlir::WalkOrder::PreOrder>([&](mlir::Operation* op) {
    hash = llvm::hash_combine(hash, op->getName(), op->getAttrDictionary());
    for (const mlir::Value value : llvm::concat<mlir::Value>(op->getOperands(), op->getResults()))
      hash = llvm::hash_combine(hash, number(value), value.getType());
  });
  for (const Scope& scope : open_)
    for (const auto& [index, use] : scope.uses)
      if (scope.id == id) hash = llvm::hash_combine(hash, index, number(variables_[index].current));
  return hash;
}

int Scopes::declare(mlir::Value initial, DType dtype) {
  variables_.push_back({initial, dtype, open_.back().id});
  return static_cast<int>(variables_.size()) - 1;
}

Scopes::Variable& Scopes::use(int index) {
  Variable& variable = variables_[index];
  check_visible(variable.scope);
  for (Scope& scope : open_) {
    if (scope.last_when) scope.last_when->op = nullptr;
    if (scope.id <= variable.scope || scope.uses.contains(index)) continue;
    const mlir::Value before = variable.current;
    if (is_loop(scope.kind))
      variable.current = scope.block->addArgument(before.getType(), scope.location);
    scope.uses[index] = {before, variable.current};
  }
  if (ir::is_tile(variable.current) && is_outside_role(variable.scope))
    ir::fail(trace_.location,
             "a Var that holds a tile must be declared inside the role that uses it");
  return variable;
}

Value Scopes::read(int index) {
  const Variable& variable = use(index);
  if (variable.assigned_in_role && !role())
    ir::fail(trace_.location, "a role assigned this Var, so it has no one value after the roles");
  return trace_.wrap(variable.current, variable.dtype);
}

void Scopes::write(int index, mlir::Value value) {
  Variable& variable = use(index);
  variable.current = value;
  variable.assigned_in_role &= innermost() != ScopeKind::launch;
}

std::pair<mlir::Type, DType> Scopes::type_of(int index) const {
  check_visible(variables_[index].scope);
  return {variables_[index].current.getType(), variables_[index].dtype};
}

int Scopes::owner_of(mlir::Value value) const {
  for (const Scope& scope : open_)
    if (scope.block == value.getParentBlock()) return scope.id;
  return open_.back().id;
}

void Scopes::check_visible(int id) const {
  if (const auto closed = closed_.find(id); closed != closed_.end())
    ir::fail(trace_.location,
             fmt::format("this uses a value from the region at {}, which has ended\n"
                         "  to carry a value out of a `range` or `when`, assign it to a Var",
                         ir::describe(closed->second)));
}

bool Scopes::is_outside_role(int id) const {
  return llvm::any_of(
      open_, [&](const Scope& scope) { return scope.kind == ScopeKind::role && scope.id > id; });
}

bool Scopes::is_in_loop() const {
  return llvm::any_of(open_, [](const Scope& scope) {
    if (scope.kind != ScopeKind::range) return scope.kind == ScopeKind::loop;
    // A range of one iteration repeats nothing.
    return constant_of(scope.operands[0]) != 0 || constant_of(scope.operands[1]) != 1;
  });
}

bool Scopes::is_in_when() const {
  return llvm::any_of(open_, [](const Scope& scope) { return scope.kind == ScopeKind::when; });
}

ir::RoleOp Scopes::role() const {
  for (const Scope& scope : open_)
    if (scope.kind == ScopeKind::role) return llvm::cast<ir::RoleOp>(scope.block->getParentOp());
  return nullptr;
}

int Scopes::conditional_id() const {
  for (const Scope& scope : llvm::reverse(open_))
    if (scope.kind >= ScopeKind::function && scope.kind != ScopeKind::rest) return scope.id;
  return 0;
}

}  // namespace kiln::detail
