// Lets a loop fetch ahead for itself, where it has no producer: each iteration ends by refilling
// the stage that it has read, with the tiles of a later iteration.
//
//   scf.for %k {                  kiln.copy <x[0]>, <stage 0>; kiln.copy <x[1]>, <stage 1>
//     %x = kiln.load <x[%k]>  =>  scf.for %k {
//     ...                           %x = kiln.load <stage %slot>
//   }                               ...
//                                   kiln.copy <x[%k + 2]>, <stage %slot> }

#include "compiler/schedule/prefetch_loops.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/liveness.h"
#include "compiler/analysis/tma.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/padding.h"
#include "compiler/schedule/producer.h"
#include "compiler/schedule/stages.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

/// More would hide no more latency, and keep a second block off the SM.
constexpr int most_own_stages = 4;

struct Prefetch {
  scf::ForOp loop;
  SmallVector<LoadOp> loads;
  Operations sources;  ///< Of the loads' operands.
  int64_t bytes = 0;
  SmallVector<Value> buffers;
};

/// Starts the copies of the iteration that is `distance` after the one at `index`, if there is one,
/// and gives their tokens.
SmallVector<Value> fetch_ahead(IrBuilder& at, Prefetch& ring, Value index, int distance,
                               Value slot) {
  const Value ahead = at.mul(ring.loop.getStep(), distance);
  const Value wanted =
      at.compare(arith::CmpIPredicate::slt, ahead, at.sub(ring.loop.getUpperBound(), index));
  // What an iteration past the last computes might not be safe to compute.
  IRMapping values;
  values.map(ring.loop.getInductionVar(),
             at.select(wanted, at.add(index, ahead), ring.loop.getLowerBound()));
  for (Operation* op : ring.sources) at.clone(*op, values);
  SmallVector<Value> tokens;
  for (auto [load, buffer] : llvm::zip(ring.loads, ring.buffers)) {
    CopyOp copy = copy_to_stage(at, load, values, buffer, slot);
    IrBuilder before(copy);
    const Value own = copy.getMask();
    const Value all = own && is_tile(own) ? before.emit<SplatOp>(own.getType(), wanted) : wanted;
    copy.getMaskMutable().assign(own ? before.make<arith::AndIOp>(all, own) : all);
    tokens.push_back(copy);
  }
  return tokens;
}

void rewrite(Prefetch& ring, int stages) {
  skip_if_empty(ring.loop);
  IrBuilder at(OpBuilder(ring.loop), ring.loads.front().getLoc());
  const auto wait = [&](ValueRange tokens) {
    for (const Value token : llvm::reverse(tokens)) at.emit<WaitOp>(token);
  };
  for (LoadOp load : ring.loads) {
    ring.buffers.push_back(new_stages(at, load, stages));
    explain(load, fmt::format("load pipelined in {} stages, with no producer", stages));
  }
  const auto count = std::ssize(ring.loads);
  const Value start = ring.loop.getLowerBound();
  const SmallVector<Value> first = fetch_ahead(at, ring, start, 0, at.i32(0));
  // The iteration's slot, and the tokens of the iterations after it.
  SmallVector<Value> state{at.i32(0)};
  for (int i = 1; i < stages; ++i) state.append(fetch_ahead(at, ring, start, i, at.i32(i)));
  wait(first);
  IRRewriter rewriter(at);
  ring.loop =
      cast<scf::ForOp>(*ring.loop.replaceWithAdditionalIterOperands(rewriter, state, false));
  at.setInsertionPointAfter(ring.loop);
  wait(ring.loop.getResults().take_back(count));

  Operation* yield = ring.loop.getBody()->getTerminator();
  state = llvm::to_vector_of<Value>(ring.loop.getRegionIterArgs().take_back(state.size()));
  const Value slot = state.front();
  at.setInsertionPoint(yield);
  // One barrier then shows the next stage to all threads, and frees this one.
  wait(ArrayRef(state).slice(1, count));
  state.erase(state.begin() + 1, state.begin() + 1 + count);
  state.append(fetch_ahead(at, ring, ring.loop.getInductionVar(), stages, slot));
  const Value next = at.add(slot, 1);
  state.front() = at.select(at.equal(next, stages), at.i32(0), next);
  yield->setOperands(yield->getNumOperands() - state.size(), state.size(), state);

  for (auto [load, buffer] : llvm::zip(ring.loads, ring.buffers)) {
    restore_padding(load);
    at.setInsertionPoint(load);
    read_from_stage(at, load, buffer, slot);
  }
}

/// The loops to rewrite; none if some loop needs a producer that can run ahead of it.
SmallVector<Prefetch> find_rings(ArrayRef<Feed> feeds) {
  SmallVector<Prefetch> rings;
  for (const Feed& feed : feeds) {
    if (!feed.is_innermost(feeds)) continue;
    auto loop = dyn_cast<scf::ForOp>(feed.loop());
    if (!loop) return {};
    auto* known = llvm::find_if(rings, [&](const Prefetch& ring) { return ring.loop == loop; });
    Prefetch& ring = known == rings.end() ? rings.emplace_back(Prefetch{loop}) : *known;
    for (LoadOp load : feed.loads)
      if (feed.block() != loop.getBody() ||
          !add_sources(load->getOperands(), loop, loop.getInductionVar(), ring.sources))
        return {};
    ring.loads.append(feed.loads);
    ring.bytes += feed.bytes();
  }
  return rings;
}

/// Why a load of a loop with no product cannot be fetched ahead; empty if it can.
std::string obstacle_to_streaming(LoadOp load, scf::ForOp loop, Operations& sources) {
  Access access = *Access::of(load);
  if (!access.global.getConstant()) return std::string(written_tensor);
  if (!loop) return "the loop's iterations cannot be counted before it starts";
  if (load->getParentOp() != loop) return "it is under a condition";
  if (!suits_cp_async(access)) return "its rows are not known to be aligned to 16 bytes";
  if (has_padding(load) && !access.indices.empty()) return "it has both indices and padding";
  if (!add_sources(load->getOperands(), loop, loop.getInductionVar(), sources))
    return "its place depends on an earlier iteration";
  if (!llvm::all_of(sources,
                    [](Operation* op) { return loads_constant(op) || isMemoryEffectFree(op); }))
    return "its place depends on memory that changes";
  return "";
}

/// `room` is measured when a loop first needs it, and shrinks by each ring.
void prefetch_stream(LaunchOp launch, Operation* op, std::optional<int64_t>& room) {
  // Enough bytes in flight for each thread to hide the latency of memory.
  constexpr int64_t wanted_bytes = 128;
  Prefetch ring{dyn_cast<scf::ForOp>(op)};
  for (LoadOp load : collect<LoadOp>(op)) {
    if (words_in(load) < Team(op).threads() || !Access::of(load)->global) continue;
    // An iteration that waits for one load gains nothing from having the others early.
    if (const std::string why = obstacle_to_streaming(load, ring.loop, ring.sources); !why.empty())
      return explain(load, "load not pipelined: " + why);
    ring.loads.push_back(load);
  }
  llvm::erase_if(ring.loads, [&](LoadOp load) { return ring.sources.contains(load); });
  if (ring.loads.empty()) return;
  ring.bytes = Feed{{ring.loads.begin(), ring.loads.end()}}.bytes();
  const int64_t enough = wanted_bytes * Team(op).threads();
  const std::optional<APInt> iterations = ring.loop.getStaticTripCount();
  const int asked = static_cast<int>(launch.getStages());
  const char* why = nullptr;
  if (!asked && iterations && iterations->ule(most_own_stages)) why = "it is too short";
  if (!asked && ring.bytes >= enough) why = "one iteration's loads keep the memory busy";
  if (asked == 1) why = "the author asked for one stage";
  if (!why && !room) room = measure_room(launch, lower_pipelines).without_slices;
  const int stages = std::min(
      asked ? asked : std::clamp(static_cast<int>(enough / ring.bytes), 2, most_own_stages),
      stages_that_fit(room.value_or(0) / Team(op).copies, ring.bytes));
  if (!why && stages < 2) why = "two stages do not fit in shared memory";
  if (why) return explain(ring.loads.back(), std::string("loop not pipelined: ") + why);
  *room -= stages * ring.bytes * Team(op).copies;
  rewrite(ring, stages);
}

SmallVector<LoadOp> find_held_operands(LaunchOp launch) {
  const auto has_atom = [](Operation* user) { return cast<MmaOp>(user).getAtom().has_value(); };
  return llvm::filter_to_vector(collect<LoadOp>(launch), [&](LoadOp load) {
    return !load->use_empty() && loads_constant(load) && !has_padding(load) && can_hold(load) &&
           llvm::none_of(load->getUsers(), has_atom);
  });
}

}  // namespace

void prefetch_streams(LaunchOp launch) {
  // Products need the shared memory more, and an author's own copies show who schedules.
  if (holds<MmaOp, TmemMmaOp, CopyOp>(*launch)) return;
  std::optional<int64_t> room;
  for (Operation* loop : collect<LoopLikeOpInterface>(launch))
    if (collect<LoopLikeOpInterface>(loop).size() == 1 && !holds<GridControlOp>(*loop) &&
        llvm::none_of(collect<PtxOp>(loop),
                      [](PtxOp ptx) { return ptx.getEffect() >= PtxEffect::block; }))
      prefetch_stream(launch, loop, room);
}

void stage_held_operands(LaunchOp launch) {
  const SmallVector<LoadOp> held = find_held_operands(launch);
  if (held.empty() || holds<RoleOp>(*launch)) return;
  int64_t words = most_live_words(launch);
  for (LoadOp load : held) words += words_to_hold(load);
  const Team team(launch);
  const int start = registers_at_start(team.warps, static_cast<int>(launch.getOccupancy()));
  if (words / team.threads() + spare_registers <= start) return;
  const auto stage = [](LaunchOp scope) {
    for (LoadOp load : find_held_operands(scope)) {
      IrBuilder at(load);
      const Value buffer = new_stages(at, load, 1), slot = at.i32(0);
      at.emit<WaitOp>(copy_to_stage(at, load, {}, buffer, slot));
      read_from_stage(at, load, buffer, slot);
    }
  };
  if (measure_room(launch, lower_pipelines, stage).with_thinnest_slices < 0) return;
  for (LoadOp load : held) explain(load, "operand kept in shared memory, as registers are short");
  stage(launch);
}

bool prefetch_loops(LaunchOp launch, ArrayRef<Feed> feeds) {
  SmallVector<Prefetch> rings = find_rings(feeds);
  if (rings.empty()) return false;
  // The loops run one after another, so their buffers share memory, except in a role's copies.
  const int copies = Team(rings.front().loop).copies;
  int64_t bytes = 0;
  for (const Prefetch& ring : rings)
    bytes = copies == 1 ? std::max(bytes, ring.bytes) : bytes + copies * ring.bytes;
  const int stages = StageRoom(launch, bytes, 0).stages(most_own_stages);
  if (stages < 2) return false;
  for (Prefetch& ring : rings) rewrite(ring, stages);
  return true;
}

}  // namespace kiln::ir
