// Follows the marks of `in_role`. Each role gets a copy of the loops and branches, with its own
// operations and the cheap work that they need. A value that two roles need goes through a ring:
//
//   scf.for {                        role 0 { scf.for { kiln.acquire consumer %p
//     %w = unpack {role = 1}    =>                      kiln.mma %a, <stage>; kiln.release %p } }
//     kiln.mma %a, %w }              role 1 { scf.for { %w = unpack; kiln.acquire producer %p
//                                                       kiln.store %w, <stage>; kiln.commit %p } }
//
// Every wait is for something earlier in the author's order, so there can be no deadlock.

#include "compiler/schedule/split_roles.h"

#include <set>

#include "compiler/analysis/flow.h"
#include "compiler/analysis/liveness.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/producer.h"
#include "compiler/schedule/schedule.h"
#include "compiler/schedule/slice.h"
#include "compiler/schedule/stages.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

Operation* first_mark(Operation* scope) {
  for (Operation* op : collect<Operation*>(scope))
    if (op->hasAttr(role_attribute)) return op;
  return nullptr;
}

bool is_tile_level(Operation* op) {
  if (auto id = dyn_cast<IdOp>(op)) return id.getId() > Id::warp;
  if (auto product = dyn_cast<MmaOp>(op)) return !product.getAsync();
  if (const std::optional<Access> access = Access::of(op)) return access->global;
  return is_control(op) || isa<PrintOp, CheckOp>(op) ||
         (isMemoryEffectFree(op) && !isa<FragmentOp>(op));
}

/// Who runs each operation. What has no role follows from indices and constant tensors alone, and
/// any role can repeat it. So it can take a producer's stage, and read it.
class Assignment {
 public:
  explicit Assignment(Operation* scope) {
    scope->getRegion(0).walk<WalkOrder::PreOrder>([&](Operation* op) {
      ops.push_back(op);
      if (const auto mark = op->getAttrOfType<IntegerAttr>(role_attribute))
        assign(op, static_cast<int>(mark.getInt()));
      else if (isa<MmaOp, AtomicOp>(op) ||
               (isa<LoadOp>(op) && Access::of(op)->global && !loads_constant(op)))
        assign(op, 0);
      return is_control(op) ? WalkResult::advance() : WalkResult::skip();
    });
    while (spread()) continue;
    for (Operation* op : ops)
      if (isa<StoreOp, PrintOp, CheckOp>(op)) of_ops.try_emplace(op, 0);
  }

  std::optional<int> of(Value value) const {
    return of_values_.contains(value) ? std::optional(of_values_.at(value)) : std::nullopt;
  }
  /// The role that needs an operand.
  std::optional<int> of(OpOperand& use) const {
    Operation* op = use.getOwner();
    while (!isa<RoleOp>(op->getParentOp()) && !is_control(op->getParentOp()))
      op = op->getParentOp();
    if (!is_control(op)) return of_ops.at(op);
    return successors_of(use).empty() ? std::nullopt : of(successors_of(use).front());
  }

  /// How many roles run an operation that `counts`.
  int count(function_ref<bool(Operation*)> counts) const {
    std::set<int> roles;
    for (const auto& [op, role] : of_ops)
      if (counts(op)) roles.insert(role);
    return static_cast<int>(roles.size());
  }

  SmallVector<Operation*> ops;
  DenseMap<Operation*, int> of_ops;

 private:
  void assign(Operation* op, int role) {
    of_ops[op] = role;
    for (const Value result : op->getResults()) of_values_[result] = role;
  }

  /// What a loop carries stays with the role that hands it on. Any other operation goes where its
  /// largest operand is, so that the least has to move.
  bool spread() {
    const size_t known = of_values_.size() + of_ops.size();
    for (Operation* op : llvm::reverse(ops))
      for (OpOperand& use : op->getOpOperands())
        for (const Value successor : of(use.get()) ? successors_of(use) : SmallVector<Value>())
          of_values_.try_emplace(successor, of_values_.lookup(use.get()));
    for (Operation* op : ops) {
      Value largest;
      for (const Value input : all_inputs_of(op))
        if (of(input) && (!largest || words_in(input) > words_in(largest))) largest = input;
      if (largest && !is_control(op) && !of_ops.contains(op)) assign(op, of_values_.at(largest));
    }
    return of_values_.size() + of_ops.size() > known;
  }

  DenseMap<Value, int> of_values_;
};

[[noreturn]] void refuse(Operation* mark, Operation* op, std::string_view cause) {
  fail(mark, "in_role: this mark cannot hold, since {} {}", describe(op->getLoc()), cause);
}

void check(const Assignment& roles, LaunchOp launch, Operation* mark) {
  DenseMap<uint32_t, int> writers;
  // What is before the start runs in all roles.
  for (Operation* op :
       llvm::make_range(llvm::find(roles.ops, &*start_of_consumer(launch)), roles.ops.end())) {
    if (!is_tile_level(op)) refuse(mark, op, "schedules by hand");
    if (!roles.of_ops.contains(op)) continue;
    const int role = roles.of_ops.at(op);
    if (Access::of(op) && !loads_constant(op) &&
        writers.try_emplace(Access::of(op)->global.getResource(), role).first->second != role)
      refuse(mark, op, "shares a written tensor with another role");
    for (Operation* around = op->getParentOp(); around != launch; around = around->getParentOp())
      for (const Value condition : conditions_of(around))
        if (roles.of(condition).value_or(role) != role)
          refuse(mark, op, "is under a condition that another role computes");
  }
}

class RoleSplitter {
 public:
  RoleSplitter(RoleOp body, Operation* mark) : body_(body), mark_(mark), roles_(body) {}

  /// Gives each role's operations that have effects.
  std::map<int, SmallVector<Operation*>> connect() {
    SmallVector<Value> values;
    for (Operation* op : roles_.ops) {
      llvm::append_range(values, op->getResults());
      for (Region& region : op->getRegions())
        if (is_control(op)) llvm::append_range(values, region.getArguments());
    }
    for (const Value value : values) {
      std::map<int, SmallVector<OpOperand*>> readers;
      for (OpOperand& use : value.getUses())
        if (const auto role = roles_.of(value) ? roles_.of(use) : std::nullopt;
            role && role != roles_.of(value))
          readers[*role].push_back(&use);
      for (const auto& [role, uses] : readers) send(value, role, uses);
    }
    std::map<int, SmallVector<Operation*>> roots;
    for (Operation* op : collect<Operation*>(body_))
      if (roles_.of_ops.contains(op) && !isa<MmaOp>(op) && !wouldOpBeTriviallyDead(op))
        roots[roles_.of_ops.at(op)].push_back(op);
    return roots;
  }

 private:
  void send(Value value, int to, ArrayRef<OpOperand*> uses) {
    const Type element = getElementTypeOrSelf(value);
    if (!element.isIntOrFloat() || element.isInteger(1))
      refuse(mark_, owner_of(value), "would have to pass a view or a mask to another role");
    Block* block = value.getParentBlock();
    const bool repeats =
        owner_of(value)->getParentOfType<LoopLikeOpInterface>() || isa<BlockArgument>(value);
    // A large tile that goes to registers frees its stage at once, so a second would be wasted.
    const bool goes_to_registers = llvm::none_of(
        uses, [](OpOperand* use) { return isa<MmaOp, PermuteOp, ExtractOp>(use->getOwner()); });
    const int stages = repeats && !(goes_to_registers && words_in(value) > 2048) ? 2 : 1;
    IrBuilder at(OpBuilder(body_), value.getLoc());
    Point shape(shape_of(value));
    shape.insert(shape.begin(), stages);
    const Value buffer = new_alloc(at, "between roles", shape, element);
    const Value ring = at.emit<PipelineOp>(stages, Sharing::all);

    at.setInsertionPoint(
        span_in(*block, llvm::map_to_vector(uses, std::mem_fn(&OpOperand::getOwner))).first);
    const Value read = at.emit<AcquireOp>(ring, Side::consumer).getSlot();
    LoadOp load = load_window(at, stage_of(at, buffer, read));
    for (OpOperand* use : uses) use->set(load);
    at.setInsertionPoint(load);
    read_from_stage(at, load, buffer, read);
    Operation* last = span_in(*block, readers_of_stage(read)).second;
    roles_.of_ops[IrBuilder::after(last).emit<ReleaseOp>(ring, read, Signal::warps)] = to;

    at.setInsertionPointAfterValue(value);
    const Value slot = at.emit<AcquireOp>(ring, Side::producer).getSlot();
    const int from = roles_.of(value).value_or(0);
    roles_.of_ops[store_window(at, stage_of(at, buffer, slot), value)] = from;
    roles_.of_ops[at.emit<CommitOp>(ring, slot, Signal::warps)] = from;
    explain(ring.getDefiningOp(), fmt::format("passed from role {} to role {}", from, to));
  }

  RoleOp body_;
  Operation* mark_;
  Assignment roles_;
};

}  // namespace

int count_marked_roles(LaunchOp launch) {
  return first_mark(launch) ? Assignment(launch).count([](Operation*) { return true; }) : 1;
}

void follow_marks(RoleOp body) {
  auto launch = body->getParentOfType<LaunchOp>();
  Operation* mark = first_mark(body);
  const Location where = mark->getLoc();
  const int warps = static_cast<int>(body.getWarps()),
            budget = static_cast<int>(body.getRegisters());
  int taken = 0;
  for (const auto& [number, roots] : RoleSplitter(body, mark).connect()) {
    IrBuilder at(body);
    RoleOp role = new_role(at, fmt::format("role {}", number), taken, warps, 1, budget);
    IrBuilder inside(OpBuilder::atBlockEnd(role.getBody()), launch.getLoc());
    IRMapping values;
    Slice(body, roots)
        .repeat(inside, *body.getBody(), values, [](IrBuilder&, Operation*, IRMapping&) {});
    taken += warps;
  }
  auto producer = dyn_cast_or_null<RoleOp>(body->getNextNode());
  if (producer) producer.setFirstWarp(taken);
  body.erase();
  launch.walk([](Operation* op) { op->removeAttr(role_attribute); });
  launch.setWarps(producer ? warp_after(producer) : std::max(taken, warps));
  // Each role may yet get a producer's warp.
  const int start = registers_at_start(taken + 4, static_cast<int>(launch.getOccupancy()));
  const int room = std::max(budget, start) - fewest_spare_registers;
  const int64_t needed = most_live_words(launch) / 32 / warps;
  if (taken > most_consumer_warps || needed > room)
    fail(where, fmt::format("in_role: {} roles of {} warps leave room for {} registers in each "
                            "thread, and tiles need {}",
                            taken / warps, warps, room, needed));
}

void follow_marks(LaunchOp launch) {
  if (!first_mark(launch)) return;
  Block& all = *launch.getBody();
  const Block::iterator start = start_of_consumer(launch);
  IrBuilder at(OpBuilder::atBlockEnd(&all), launch.getLoc());
  RoleOp body = new_role(at, "all", 0, static_cast<int>(launch.getWarps()), 1, 0);
  body.getBody()->getOperations().splice(body.getBody()->end(), all.getOperations(), start,
                                         body->getIterator());
  follow_marks(body);
}

void split_roles(LaunchOp launch) {
  Operation* mark = first_mark(launch);
  if (!mark) return;
  if (holds<RoleOp>(*launch)) fail(mark, "in_role: the launch has roles of its own");
  const Assignment roles(launch);
  check(roles, launch, mark);
  const SmallVector<Feed> feeds = quietly_find_feeds(launch);
  Slice producer(launch);
  for (const Feed& feed : feeds)
    for (LoadOp load : feed.loads) producer.add(load);
  const bool share_producer =
      roles.count([](Operation* op) { return isa<MmaOp>(op); }) > 1 &&
      count_marked_roles(launch) * launch.getWarps() <= most_consumer_warps &&
      producer.draws().empty() && can_have_producer(launch, launch, feeds);
  if (!share_producer) follow_marks(launch);
}

}  // namespace kiln::ir
