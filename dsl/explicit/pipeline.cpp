#include "dsl/pipeline.h"

#include <deque>

#include "compiler/analysis/storage.h"
#include "compiler/analysis/uses.h"
#include "compiler/ir/tensor_memory.h"
#include "dsl/core/host.h"
#include "dsl/mma.h"
#include "dsl/tensor_memory.h"
#include "dsl/trace/view.h"

namespace kiln {

namespace detail {

/// A place in the ring: a slot, and the parity of how often the ring has gone round.
struct Position {
  Var slot = cast(0, i32), parity = cast(0, i32);
  Var is_due = cast(true, boolean);  ///< Whether the slot has yet to be waited for.
};

/// How many arrivals one `produce` or `consume` leads to.
struct Tally {
  mlir::Operation* role = nullptr;
  mlir::Location where;
  bool produces = false;
  int arrivals = 0;
};

struct PipelineState {
  int stages;
  PipelineOptions options;
  std::vector<Tensor> buffers;
  Barriers full, empty;
  Position producer, consumer;
  std::deque<Tally> tallies;
  std::vector<ir::ArriveOp> releases;
  std::vector<ir::TmemCommitOp> commits;
  bool multicast = false;
};

struct StageState {
  std::shared_ptr<PipelineState> pipeline;
  Value slot;
  Tally& tally;
};

}  // namespace detail

using namespace detail;

namespace {

Tensor ring_of(const Tensor& buffer, int stages) {
  auto like = buffer.state().is_global()
                  ? nullptr
                  : tracing().get(buffer.state().allocation).getDefiningOp<ir::AllocOp>();
  Shape shape = tile_shape(buffer, "pipeline");
  if (!like || like.getShape() != llvm::ArrayRef(shape))
    reject("pipeline: each buffer must come straight from `shared`");
  shape.insert(shape.begin(), stages);
  ir::StorageAttr storage = like.getStorageAttr();
  if (storage) {
    const ir::Storage one(like);
    ir::Digits digits(storage.getDigits());
    for (ir::Digit& digit : digits) ++digit.axis;
    digits.push_back(
        {stages, 0, ir::round_up(one.bytes(), one.alignment()) / size_of(buffer.dtype())});
    storage = ir::StorageAttr::get(like.getContext(), digits, one.swizzle());
  }
  return shared_tensor(shape, buffer.dtype(), like.getName(), storage);
}

/// The arrivals of all roles in one phase. A role must make as many wherever it takes a stage.
int total_arrivals(const PipelineState& state, bool produces) {
  llvm::MapVector<mlir::Operation*, const Tally*> by_role;
  for (const Tally& tally : state.tallies) {
    if (tally.produces != produces) continue;
    if (tally.arrivals == 0)
      ir::fail(tally.where,
               produces ? "this stage is never filled: copy into it, or store and then commit"
                        : "this stage is never released");
    const Tally* first = by_role.insert({tally.role, &tally}).first->second;
    if (first->arrivals != tally.arrivals)
      ir::fail(tally.where,
               fmt::format("this stage gets {} arrivals, and the one at {} gets {}\n  make the "
                           "same copies into each",
                           tally.arrivals, ir::describe(first->where), first->arrivals));
  }
  int total = 0;
  for (auto [role, tally] : by_role) {
    const bool all_copies = role && (produces || !state.options.in_turn);
    total += tally->arrivals *
             (all_copies ? static_cast<int>(llvm::cast<ir::RoleOp>(role).getCopies()) : 1);
  }
  return std::max(total, 1);
}

/// A block that multicasts writes its peers' slots too, so it needs their releases.
void set_counts(PipelineState& state) {
  state.full.set_arrivals(total_arrivals(state, true));
  state.empty.set_arrivals(total_arrivals(state, false) * (state.multicast ? cluster_size() : 1));
  for (ir::ArriveOp release : state.releases) release.setAllPeers(state.multicast);
  for (ir::TmemCommitOp commit : state.commits) {
    // A pair's products read the stages of both its blocks.
    const bool paired = ir::uses_pairs(commit->getParentOfType<ir::LaunchOp>());
    if (paired && (state.multicast || cluster_size() != 2))
      ir::fail(commit.getLoc(),
               "paired products release stages only in a cluster of 2 with no multicast\n  use "
               "barriers and arrive_after_products");
    if (state.multicast || paired)
      commit.getBlocksMutable().assign(tracing().get(cast((1 << cluster_size()) - 1, i32)));
  }
}

Value wait_for_slot(PipelineState& state, bool produces) {
  Position& position = produces ? state.producer : state.consumer;
  Value slot = position.slot;
  const Value parity = position.parity, last = slot == state.stages - 1;
  if (produces || !state.options.waits_ahead) {
    (produces ? state.empty : state.full)[slot].wait(produces ? parity ^ 1 : parity);
  } else {
    for (auto _ : when(position.is_due)) state.full[slot].wait(parity);
  }
  position.is_due = true;
  position.slot = kiln::where(last, 0, slot + 1);
  position.parity = parity ^ cast(last, i32);
  return slot;
}

/// A block must outlive its peers' releases. Waiting for them is cheaper than a cluster barrier.
void drain(PipelineState& state) {
  Trace& trace = tracing();
  const auto is_producer = [&](const Tally& tally) {
    return tally.produces && tally.role == trace.scopes.role();
  };
  if (!state.multicast || llvm::none_of(state.tallies, is_producer)) return;
  for (int i = 0; i < state.stages; ++i) wait_for_slot(state, true);
  for (const Barriers* barriers : {&state.full, &state.empty})
    trace.get((*barriers)[0].group())
        .getDefiningOp()
        ->setAttr(ir::drained_attribute, trace.builder.getUnitAttr());
}

Stage take_stage(const std::shared_ptr<PipelineState>& state, bool produces, Location where) {
  Trace& trace = Trace::in_launch(where, "a pipeline");
  const Value slot = wait_for_slot(*state, produces);
  Tally& tally = state->tallies.emplace_back(Tally{trace.scopes.role(), trace.location, produces});
  return Stage(std::make_shared<StageState>(StageState{state, slot, tally}));
}

}  // namespace

Tensor Stage::operator[](int buffer) const {
  const std::vector<Tensor>& buffers = state_->pipeline->buffers;
  if (buffer < 0 || buffer >= std::ssize(buffers))
    reject("the pipeline has {} buffers, and none of index {}", buffers.size(), buffer);
  TensorState view = buffers[buffer][state_->slot].state();
  if (state_->tally.produces) {
    view.barrier_for_copy = [stage = state_](bool multicast) {
      ++stage->tally.arrivals;
      stage->pipeline->multicast |= multicast && cluster_size() > 1;
      return stage->pipeline->full[stage->slot];
    };
  }
  return make_tensor(view);
}

void Stage::commit(Location where) const {
  if (!state_->tally.produces) refuse_at(where, "commit is for a stage from `produce`");
  state_->pipeline->full[state_->slot].arrive(where);
  state_->tally.arrivals += current_role().warps;
}

void Stage::release(Location where) const {
  if (state_->tally.produces) refuse_at(where, "release is for a stage from `consume`");
  state_->pipeline->empty[state_->slot].arrive(where);
  state_->pipeline->releases.push_back(
      llvm::cast<ir::ArriveOp>(tracing().builder.getBlock()->back()));
  state_->tally.arrivals = current_role().warps;
}

void Stage::release_after(const Operand& pending) const {
  after(pending, [&] { release(pending.where); });
}

void Stage::release_after_products(Location where) const {
  if (state_->tally.produces) refuse_at(where, "release is for a stage from `consume`");
  arrive_after_products(state_->pipeline->empty[state_->slot], {}, where);
  state_->pipeline->commits.push_back(
      llvm::cast<ir::TmemCommitOp>(tracing().builder.getBlock()->back()));
  state_->tally.arrivals = 1;
}

Stage Pipeline::produce(Location where) const { return take_stage(state_, true, where); }
Stage Pipeline::consume(Location where) const { return take_stage(state_, false, where); }

void Pipeline::wait_ahead(Location where) const {
  if (!state_->options.waits_ahead) refuse_at(where, "wait_ahead needs the option `waits_ahead`");
  Position& position = state_->consumer;
  state_->full[{position.slot, where}].wait({position.parity, where});
  position.is_due = false;
}

void Pipeline::skip(const Operand& stages) const {
  if (constant_of(stages) == 0) return;
  Position& position = state_->consumer;
  const Value ahead = cast(Operand(position.slot, stages.where) + as_index(stages, "skip"), u32);
  position.is_due = true;
  position.slot = ahead % state_->stages;
  position.parity = position.parity ^ (ahead / state_->stages & 1);
}

Pipeline pipeline(int stages, const std::vector<Tensor>& buffers, PipelineOptions options,
                  Location where) {
  Trace& trace = Trace::in_launch(where, "a pipeline");
  if (trace.scopes.innermost() != ScopeKind::launch)
    reject("a pipeline belongs directly in its launch, before the roles that use it");
  if (stages < 1 || stages > 32) reject("a pipeline has 1 to 32 stages, not {}", stages);
  std::vector<Tensor> rings;
  for (const Tensor& buffer : buffers) rings.push_back(ring_of(buffer, stages));
  const auto state = std::make_shared<PipelineState>(PipelineState{
      stages, options, rings, Barriers(stages, 1, "full"), Barriers(stages, 1, "empty")});
  trace.launch->at_end.emplace_back(
      [state] { tracing().scopes.role() ? drain(*state) : set_counts(*state); });
  return Pipeline(state);
}

Turns::Turns(int copies, Location where)
    : copies_(copies), barriers_(copies, 1, "turns", where), parity_(cast(0, i32)) {}

void Turns::take(Location where) {
  if (copies_ == 1) return;
  const Value mine = role_copy(where);
  if (current_role().copies != copies_)
    reject("these turns are for {} copies, and the role has {}", copies_, current_role().copies);
  barriers_[mine].wait(parity_ ^ cast(mine == 0, i32));
  parity_ ^= 1;
}

void Turns::pass(Location where) {
  if (copies_ == 1) return;
  const Value next = role_copy(where) + 1;
  barriers_.set_arrivals(current_role().warps);
  barriers_[kiln::where(next == copies_, 0, next)].arrive(where);
}

void independent_trips(Location where) {
  Trace& trace = Trace::in_launch(where, "independent_trips");
  if (trace.scopes.innermost() != ScopeKind::range)
    reject("independent_trips belongs directly in a `range`");
  trace.builder.getBlock()->getParentOp()->setAttr(ir::independent_attribute,
                                                   trace.builder.getUnitAttr());
}

TileIndex banded_tile(const Operand& index, const Operand& rows, const Operand& columns, int band) {
  if (band < 1) refuse_at(index.where, "a band has at least one row");
  const Value number = index / (columns * band), within = index - number * (columns * band);
  // Both divisors are constants or the host's as a rule, which is far cheaper than one that varies.
  const Value last_height = maximum((rows - 1) % band + 1, 1), whole = (number + 1) * band <= rows;
  const Value column = where(whole, within / band, within / last_height);
  // Alternate bands run backward, so each starts on the columns that the last one left in L2.
  return {number * band + within - column * where(whole, band, last_height),
          where((number & 1) == 0, column, columns - 1 - column)};
}

Values detail::my_tile_numbers(const Operand& rows, const Operand& columns) {
  const Value first = block(0, rows.where) / cluster_size(),
              clusters = block_count() / cluster_size();
  const Value count = cdiv(rows, cluster_size()) * columns;
  ir::RoleOp role = tracing().scopes.role();
  if (!role || role.getCopies() == 1) return {first, count, clusters};
  return {first + role_copy() * clusters, count, clusters * role.getCopies()};
}

TileIndex detail::my_tile(const Value& number, const Operand& rows, const Operand& columns,
                          int band) {
  independent_trips(rows.where);
  const int blocks = cluster_size();
  const TileIndex tile =
      banded_tile({number, rows.where}, cdiv(rows, blocks), columns, std::max(1, band / blocks));
  return {tile.row * blocks + cluster_rank(), tile.column};
}

}  // namespace kiln
