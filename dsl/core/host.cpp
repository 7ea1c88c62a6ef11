#include "dsl/core/host.h"

#include <bit>

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

constexpr int64_t max_grid_side = 65535;

Value on_host(const Value& value, std::string_view what) {
  if (!Trace::literal(value) && !tracing().is_host(tracing().peek(value)))
    reject(
        "{} needs a value that the host knows: signed integers that follow from the arguments' "
        "sizes and scalars",
        what);
  return value;
}

Value from_arguments(const Value& value, std::string_view what) {
  if (!tracing().call.can_decide(on_host(value, what)))
    reject("{} cannot depend on the device's size", what);
  return value;
}

Trace& outside_launches(Location where, std::string_view what) {
  Trace& trace = Trace::at(where);
  if (trace.launch) reject("{} belongs outside a launch", what);
  return trace;
}

Value query(ir::Query what, int index, Location where) {
  Trace& trace = Trace::at(where);
  return trace.wrap(trace.compute<ir::QueryOp>(trace.type_of(index_type()), what, index),
                    index_type());
}

void check_options(const LaunchOptions& options) {
  if (options.warps < 0 || options.warps > 32)
    reject("launch: a block has 1 to 32 warps, not {}", options.warps);
  if (options.cluster > 1) require_feature(&Target::tma, "clusters");
  if (options.cluster < 1 || options.cluster > target().max_cluster)
    reject("launch: a cluster has 1 to {} blocks, not {}", target().max_cluster, options.cluster);
  if (options.occupancy < 0 || options.occupancy > 32)
    reject("launch: occupancy is 1 to 32 blocks, not {}", options.occupancy);
  if (options.stages < 0 || options.stages > 32)
    reject("launch: a pipeline has 1 to 32 stages, not {}", options.stages);
}

}  // namespace

void require(const Operand& condition, std::string_view message) {
  Trace& trace = Trace::at(condition.where);
  const Value holds = on_host(as_condition(condition, "require"), "require");
  const bool is_known =
      constant_of(holds) || (trace.options.checks_call && trace.call.can_decide(holds));
  if (is_known && trace.call.evaluate(holds) == 0)
    reject("{}{}", message, trace.call.describe_inputs());
  if (!constant_of(holds)) trace.emit_on_host<ir::RequireOp>(trace.get(holds), message);
}

bool choose(const Operand& condition) {
  Trace& trace = Trace::at(condition.where);
  return trace.call.decide(from_arguments(as_condition(condition, "choose"), "choose"), true);
}

bool choose_or(const Operand& condition, bool otherwise) {
  return Trace::at(condition.where).options.every_size ? otherwise : choose(condition);
}

int64_t specialize(const Operand& value) {
  Trace& trace = Trace::at(value.where);
  const int64_t number =
      trace.call.evaluate(from_arguments(as_index(value, "specialize"), "specialize"));
  trace.call.decide(value == number, false);
  return number;
}

int64_t choose_extent(const Operand& extent, int64_t limit) {
  std::vector<int64_t> sizes;
  for (int64_t size = 1; size < std::min(limit, max_tile_elements);
       size += std::max<int64_t>(1, std::bit_floor<uint64_t>(size) / 2))
    sizes.push_back(size);
  // By bisection, so that a variant has few guards.
  const auto found =
      std::ranges::partition_point(sizes, [&](int64_t size) { return !choose(extent <= size); });
  return found == sizes.end() ? limit : *found;
}

Tensor output(const Values& shape, DType type, OutputOptions options, Location where) {
  Trace& trace = outside_launches(where, "output");
  Values extents;
  for (const Value& extent : shape)
    extents.push_back(from_arguments(as_index(extent, "output"), "an output's extent"));
  return trace.call.add_output(extents, type, options.in_place);
}

Tensor workspace(const Values& shape, DType type, WorkspaceOptions options, Location where) {
  Trace& trace = outside_launches(where, "workspace");
  Values extents;
  for (const Value& extent : shape)
    extents.push_back(on_host(as_index(extent, "workspace"), "a workspace's extent"));
  return trace.call.add_workspace(extents, type, options.zeroed);
}

void work(const Operand& flops, const Operand& bytes) {
  Trace& trace = Trace::at(flops.where);
  const auto count = [&](const Value& value) {
    return trace.get(from_arguments(as_index(value, "work"), "work"));
  };
  const mlir::Value arithmetic = count(flops);
  trace.emit_on_host<ir::WorkOp>(arithmetic, count(bytes));
}

const Target& target() { return *tracing().options.target; }
DType index_type() { return tracing().options.index_type; }
Value sm_count(Location where) { return query(ir::Query::sm_count, 0, where); }

Value resident_blocks(Location where) {
  return query(ir::Query::resident_blocks, Trace::at(where).launch_count, where);
}

void launch(const LaunchOptions& options, const std::function<void()>& body, Location where) {
  Trace& trace = outside_launches(where, "another launch");
  check_options(options);
  Values grid;
  for (const Value& extent : options.grid.extents)
    grid.push_back(on_host(as_index(extent, "a grid"), "a grid"));
  require(grid[0] % options.cluster == 0, "launch: the grid's x must be a multiple of the cluster");
  const Value fits = grid[1] <= max_grid_side && grid[2] <= max_grid_side;
  const bool folded = trace.call.can_decide(fits) && !trace.call.holds(fits);
  const Values launched = folded ? Values{grid[0] * grid[1] * grid[2], 1, 1} : grid;

  auto op = trace.emit<ir::LaunchOp>(trace.get(launched), options.warps, options.cluster,
                                     options.occupancy, options.stages, 0, options.cooperative,
                                     options.dependent && target().tma, options.beside_previous);
  trace.launch.emplace(LaunchState{op, grid, folded, options.warps > 0});
  // Thread values change what is folded, so two tracings of a loop must not differ in them.
  trace.launch->has_thread_values = trace.options.trace_loops_twice;
  const int scope = trace.scopes.open_plain(ScopeKind::launch, op.getRegion().emplaceBlock());
  body();
  Trace::at(where);
  trace.scopes.close(scope);
  trace.launch.reset();
  ++trace.launch_count;
}

Value block(int axis, Location where) {
  Trace& trace = Trace::in_launch(where, "block");
  axis = checked_axis(axis, 3, "block");
  const LaunchState& state = *trace.launch;
  const auto id =
      static_cast<ir::Id>(static_cast<int>(ir::Id::block_x) + (state.folded ? 0 : axis));
  Value index = cast(trace.wrap(trace.emit<ir::IdOp>(trace.type_of(i32), id), i32), index_type());
  if (!state.folded) return index;
  for (int inner = 0; inner < axis; ++inner) index = index / state.grid[inner];
  return index % state.grid[axis];
}

Value block_count(int axis, Location where) {
  return Trace::in_launch(where, "block_count").launch->grid[checked_axis(axis, 3, "block_count")];
}

}  // namespace kiln
