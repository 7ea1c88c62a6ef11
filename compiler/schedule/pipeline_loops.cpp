// Applies a launch's schedule, so that its loops of products load ahead. The code becomes a
// consumer role. A producer role repeats the part of it that finds the operands, and copies them
// into rings of shared buffers, as `pipeline` would.
//
//   scf.for %k {                     role "consumer" { scf.for %k {
//     %a = kiln.load ...               %slot = kiln.acquire consumer %p
//     %b = kiln.load ...        =>     %acc = kiln.mma async <stage of a>, <stage of b>, %acc
//     %acc = kiln.mma %a, %b, %acc     kiln.after %acc { kiln.release %p[%slot] } } }
//   }                                role "producer" { scf.for %k {
//                                      %slot = kiln.acquire producer %p
//                                      kiln.copy ... on %p[%slot] } }
//
// Where there can be no producer, the loop fetches ahead for itself; see prefetch_loops.cpp.

#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/compact_loops.h"
#include "compiler/schedule/cta_pairs.h"
#include "compiler/schedule/overlap_launches.h"
#include "compiler/schedule/ping_pong.h"
#include "compiler/schedule/prefetch_loops.h"
#include "compiler/schedule/producer.h"
#include "compiler/schedule/reorder.h"
#include "compiler/schedule/rings.h"
#include "compiler/schedule/split_roles.h"
#include "compiler/schedule/split_rows.h"
#include "compiler/schedule/split_sums.h"
#include "compiler/schedule/stages.h"
#include "compiler/schedule/stream_k.h"
#include "compiler/targets/budget.h"

namespace kiln::ir {

namespace {

constexpr int most_stages = 8;

class Pipeliner {
 public:
  Pipeliner(Operation* scope, Slice slice, ArrayRef<Feed> feeds, const SharedLoads& shared)
      : scope_(scope),
        launch_(isa<LaunchOp>(scope) ? cast<LaunchOp>(scope) : scope->getParentOfType<LaunchOp>()),
        slice_(std::move(slice)),
        schedule_(Schedule::of(launch_)),
        marked_roles_(count_marked_roles(launch_)),
        all_tma_(are_all_tma(feeds)),
        blocks_(innermost_blocks(feeds).takeVector()),
        rings_(form_rings(feeds, launch_, shared)) {
    if (schedule_.alternate && scope == launch_)
      ping_pong_ = PingPong::find(launch_, start_of_consumer(launch_), feeds, slice_);
  }

  /// False if not even two stages fit.
  bool choose_stages() {
    int64_t per_stage = 0, once = 0;
    for (const Ring& ring : rings_)
      (ring.is_innermost ? per_stage : once) += ring.feeds.front().bytes();
    const StageRoom room(launch_, per_stage, once);
    if (ping_pong_ &&
        (room.stages(most_stages, copies()) < 3 || !PingPong::has_registers(launch_, all_tma_))) {
      explain(launch_, "consumers do not take turns: there is no room for a second");
      ping_pong_.reset();
    }
    const int most = useful_stages(per_stage, once), stages = room.stages(most, copies());
    if (stages < 2)
      explain(rings_.back().feeds.back().loads.back(),
              "loop not pipelined: two stages do not fit in shared memory");
    if (stages >= 2 && stages <= schedule_.deepest_lag())
      fail(launch_, "a lag of {} needs {} stages, and there is room for {}",
           schedule_.deepest_lag(), schedule_.deepest_lag() + 1, stages);
    // With a second stage, the next tile's first product need not wait for this tile's last.
    const int beside_second = room.stages(most, copies(), once);
    const int enough = schedule_.occupancy > 1 ? 3 : 4;  // A second block has stages in flight too.
    const bool has_second =
        once > 0 && !schedule_.hold && !ping_pong_ && launch_.getStages() == 0 &&
        llvm::any_of(rings_, is_outer_and_repeated) &&
        beside_second >= std::min(stages, std::max(enough, schedule_.deepest_lag() + 1));
    for (Ring& ring : rings_)
      ring.stages = ring.is_innermost ? (has_second ? beside_second : stages)
                    : has_second && is_outer_and_repeated(ring) ? 2
                                                                : 1;
    return stages >= 2;
  }

  void rewrite() {
    auto [consumer, producer] = scope_ == launch_ ? make_roles() : add_producer();
    IrBuilder builder(roles_beside(consumer).front());
    for (Ring& ring : rings_)
      ring.declare(builder, ping_pong_ ? Sharing::alternating : Sharing::all);
    SmallVector<Relay> relays;
    for (AtomicOp draw : slice_.draws()) relays.emplace_back(builder, draw, slice_);

    IRMapping values;
    builder.setInsertionPointToStart(producer.getBody());
    slice_.repeat(builder, *consumer.getBody(), values,
                  [&](IrBuilder& here, Operation* op, IRMapping& repeated) {
                    for (Ring& ring : rings_)
                      if (const Feed* feed = ring.feed_ending_in(op))
                        ring.produce(here, *feed, repeated);
                    for (Relay& relay : relays) relay.send_after(here, op, repeated);
                  });
    if (ping_pong_)
      ping_pong_->split_iterations(consumer, [&](IrBuilder& here, Operation* op, IRMapping&) {
        for (Ring& ring : rings_)
          if (ring.feed_ending_in(op)) ring.skip(here);
      });
    const RowWrites writes = schedule_.split ? find_row_writes(consumer) : RowWrites();
    for (Ring& ring : rings_) ring.consume(schedule_.hold != 0);
    drop_unused_searches(consumer);
    if (schedule_.split) split_rows(consumer, writes);
    if (marked_roles_ > 1) follow_marks(consumer);
    builder.setInsertionPoint(roles_beside(producer).front());
    const Value turns = schedule_.turns
                            ? builder.emit<PipelineOp>(consumer.getCopies(), Sharing::ping_pong)
                            : Value();
    if (schedule_.overlap || schedule_.deepest_lag() > 0)
      for (Block* block : blocks_) reorder(*block, schedule_, turns);
    // Marked roles have replaced the consumer.
    if (marked_roles_ == 1)
      for (AcquireOp wait : collect<AcquireOp>(consumer)) load_scalars_before(wait);
    for (Ring& ring : rings_) ring.release();
    if (ping_pong_) ping_pong_->order_products(consumer);
    // Other copies would lose their read-only loads.
    if (all_tma_ && scope_ == launch_ && marked_roles_ == 1)
      overlap_launches(launch_, consumer, producer);
    for (Relay& relay : relays) relay.receive();
  }

 private:
  int copies() const { return ping_pong_ ? PingPong::copies : 1; }

  /// A few warps that load their own operands cannot keep an SM busy, so their ring leaves room for
  /// a second block if it is still deep then.
  int useful_stages(int64_t per_stage, int64_t once) const {
    constexpr int deep = 4;
    const int warps = Team(scope_).warps;
    const auto by_warpgroups = [&](MmaOp op) { return suits_warpgroups(op, warps); };
    if (warps > 4 || LaunchOp(launch_).getOccupancy() > 0 ||
        llvm::any_of(collect<MmaOp>(scope_), by_warpgroups))
      return most_stages;
    const int64_t fitting =
        (shared_room(target_of(launch_), 2) - once - epilogue_bytes / 4) / per_stage;
    return fitting >= deep ? static_cast<int>(std::min<int64_t>(fitting, most_stages))
                           : most_stages;
  }

  /// Whether it has operands that each tile loads before its loop.
  static bool is_outer_and_repeated(const Ring& ring) {
    const Feed& feed = ring.feeds.front();
    return !ring.is_innermost && feed.loop() && !feed.products.empty();
  }

  std::pair<RoleOp, RoleOp> make_roles() {
    const int own = static_cast<int>(launch_.getWarps()), warps = own * copies() * marked_roles_;
    size_t loads = 0;
    for (const Ring& ring : rings_)
      loads += ring.is_innermost ? ring.feeds.front().loads.size() : 0;
    // Consumers with other work hold several results. They take all the registers that they can
    // get, unless the producer needs some for its many operands.
    const bool is_busy = warps <= 8 && (schedule_.overlap || schedule_.split || marked_roles_ > 1 ||
                                        (schedule_.occupancy > 1 && warps > 4));
    const bool in_registers = !target_of(launch_).tensor_memory;
    const int64_t held = !in_registers           ? 0
                         : is_busy && loads <= 4 ? INT32_MAX
                                                 : accumulator_size(launch_) * (is_busy ? 4 : 1);
    // Beside tensor memory, consumers can spare what a producer of many operands needs.
    const bool is_light = all_tma_ && (in_registers || loads <= 3);
    const RoleRegisters budget = share_registers(target_of(launch_), warps, held, is_light,
                                                 static_cast<int>(launch_.getOccupancy()));
    const int helpers = all_tma_ && budget.producer == 0 ? 1 : 4;

    Block& body = *launch_.getBody();
    const Block::iterator start = start_of_consumer(launch_);
    IrBuilder at(OpBuilder::atBlockEnd(&body), launch_.getLoc());
    RoleOp consumer = new_role(at, "consumer", 0, own, copies(), budget.consumer);
    RoleOp producer = new_role(at, "producer", warps, helpers, 1, budget.producer);
    consumer.getBody()->getOperations().splice(consumer.getBody()->end(), body.getOperations(),
                                               start, consumer->getIterator());
    launch_.setWarps(warps + helpers);
    const int consumers = schedule_.split ? warps / 4 : warps / own;
    explain(launch_, fmt::format("roles: {} of {} warps and a producer of {}",
                                 consumers > 2    ? fmt::format("{} consumers", consumers)
                                 : consumers == 2 ? "two consumers"
                                                  : "a consumer",
                                 warps / consumers, helpers));
    return {consumer, producer};
  }

  /// For a role of the author's.
  std::pair<RoleOp, RoleOp> add_producer() {
    auto consumer = cast<RoleOp>(scope_);
    RoleOp last = roles_beside(consumer).back();
    const int helpers = all_tma_ ? 1 : 4;
    IrBuilder at(IrBuilder::after(last), consumer.getLoc());
    launch_.setWarps(std::max<int>(launch_.getWarps(), warp_after(last) + helpers));
    explain(consumer, fmt::format("roles: a consumer of {} warps and a producer of {}",
                                  consumer.getWarps(), helpers));
    return {consumer, new_role(at, "producer", warp_after(last), helpers, 1, 0)};
  }

  Operation* scope_;
  LaunchOp launch_;
  Slice slice_;
  Schedule schedule_;
  int marked_roles_;
  bool all_tma_;
  SmallVector<Block*, 2> blocks_;
  std::optional<PingPong> ping_pong_;
  std::vector<Ring> rings_;
};

/// Carries out the fields that change the launch itself. Those that must not happen twice it
/// clears.
SharedLoads apply_to_launch(LaunchOp launch) {
  if (!launch->hasAttr(schedule_attribute)) return {};
  Schedule schedule = Schedule::of(launch);
  if (schedule.stages > 0) launch.setStages(std::exchange(schedule.stages, 0));
  if (schedule.occupancy > 0) launch.setOccupancy(schedule.occupancy);
  const bool persistent = std::exchange(schedule.persistent, 0),
             pairs = std::exchange(schedule.pairs, 0),
             streams = std::exchange(schedule.stream_k, 0);
  if (const int parts = std::exchange(schedule.parts, 0); parts > 1)
    split_sums(launch, quietly_find_feeds(launch), parts);
  launch->setAttr(schedule_attribute, schedule.to_attribute(launch.getContext()));
  launch->removeAttr(runners_up_attribute);
  if (!persistent) return {};
  const SmallVector<Feed> feeds = quietly_find_feeds(launch);
  SharedLoads shared = Blocks(launch, feeds).persist(pairs, streams);
  if (streams) share_last_wave(loop_of_sums(feeds), schedule.split != 0);
  return shared;
}

void pipeline(Operation* scope, LaunchOp launch, const SharedLoads& shared) {
  Slice slice(scope);
  SmallVector<Feed> feeds = find_feeds(scope, slice);
  if (llvm::none_of(feeds, std::mem_fn(&Feed::loop))) return;
  LoadOp last = feeds.back().loads.front();
  if (launch.getStages() == 1)
    return explain(last, "loop not pipelined: the author asked for one stage");
  const std::string obstacle = obstacle_to_producer(scope, launch);
  // A wait inside the loop may be for the very operands that would be fetched ahead.
  const bool waits = llvm::any_of(feeds, [&](const Feed& feed) {
    return feed.is_innermost(feeds) &&
           llvm::any_of(collect<Operation*>(feed.loop()), involves_whole_block);
  });
  const bool has_budgets = target_of(launch).register_budgets;
  if ((!has_budgets || !obstacle.empty()) && !waits && prefetch_loops(launch, feeds)) {
    if (has_budgets) explain(last, "no producer: " + obstacle);
    return;
  }
  if (!obstacle.empty()) return explain(last, "loop not pipelined: " + obstacle);
  if (Schedule::of(launch).epilogue)
    if (const Feed after = find_epilogue(feeds, slice); !after.loads.empty())
      feeds.push_back(after);
  Pipeliner pipeliner(scope, slice, feeds, shared);
  if (pipeliner.choose_stages()) pipeliner.rewrite();
}

}  // namespace

void pipeline_loops(LaunchOp launch) {
  pair_products(launch, {});
  const SharedLoads shared = apply_to_launch(launch);
  const SmallVector<RoleOp> roles = collect<RoleOp>(launch);
  if (roles.empty()) pipeline(launch, launch, shared);
  for (RoleOp role : roles) pipeline(role, launch, shared);
  follow_marks(launch);  // If they got no producer after all.
  stage_held_operands(launch);
  prefetch_streams(launch);
}

}  // namespace kiln::ir
