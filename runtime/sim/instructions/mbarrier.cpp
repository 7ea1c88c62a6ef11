#include "runtime/sim/instructions/mbarrier.h"

#include <algorithm>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

constexpr int64_t max_count = (1 << 20) - 1;
constexpr uint32_t barrier_bytes = 8;

enum ArriveFlag : uint8_t { expects_bytes = 1, drops = 2 };

using Use = Mbarrier::Use;

std::string name_of(const Mbarrier& barrier, uint32_t pc) {
  return "the mbarrier at " + describe_shared(*barrier.block, barrier.address, pc);
}

std::string site_of(const Mbarrier& barrier, const Use& use) {
  return describe_site(barrier.block->cluster->launch, use.pc, use.stamp);
}

/// A parity tells only the last phase from the one before, so a wait that nothing orders before
/// the next phase's end may miss its own.
void check_no_waiter_is_lapped(const Mbarrier& barrier) {
  const Cluster& cluster = *barrier.block->cluster;
  for (const Use& waiter : barrier.waiters) {
    Lanes known = 0;
    for (const Layer layer : {Layer::ordered, Layer::freed, Layer::reached})
      known |= barrier.gathering.near.lanes(layer, waiter.stamp, cluster.index);
    // Lanes that wait together stay together on today's cards, but the ISA does not promise it.
    const Lanes unknown = waiter.stamp.lanes & ~known;
    if ((cluster.launch.options.strict ? unknown == 0 : known != 0) ||
        cluster.launch.has_deferred())
      continue;
    Use lapped = waiter;
    lapped.stamp.lanes = unknown;
    cluster.launch.defer(finding(
        Finding::race,
        cat("phase ", barrier.phase, " of ", name_of(barrier, waiter.pc),
            " can end before a waiter has seen the phase before it"),
        {"wait " + site_of(barrier, lapped), "arrival " + site_of(barrier, barrier.last_arrival),
         "check the wait's parity; and every thread that waits must be waited for in turn"}));
  }
}

void check_last_phase_was_seen(const Mbarrier& barrier, const Warp& warp, const Use& arrival) {
  const auto is_known = [&](const Use& waiter) {
    Lanes known = waiter.stamp.warp == warp.id;
    for (const Layer layer : {Layer::ordered, Layer::freed, Layer::reached})
      known |= warp.knows(arrival.stamp.lanes, layer, waiter.stamp);
    return known != 0;
  };
  if (barrier.phase == 0 || std::any_of(barrier.waiters.begin(), barrier.waiters.end(), is_known) ||
      warp.launch->has_deferred())
    return;
  warp.launch->defer(finding(
      Finding::race,
      cat("an arrival on phase ", barrier.phase, " of ", name_of(barrier, arrival.pc),
          " does not follow any wait for the phase before it"),
      {"arrival " + site_of(barrier, barrier.last_arrival), "arrival " + site_of(barrier, arrival),
       "set-up " + site_of(barrier, barrier.set_up),
       cat("the barrier counts ", counted(barrier.expected, "arrival"),
           ": check that, and wait until the last phase has been used before arriving again")}));
}

/// Only an arrival that comes after an addition to the phase's debt holds the phase open for it.
void anchor_additions(Mbarrier& barrier, const Warp& warp, Lanes arrivers) {
  std::erase_if(barrier.loose, [&](Use& addition) {
    for (const Layer layer : {Layer::ordered, Layer::freed, Layer::reached})
      addition.stamp.lanes &= ~warp.knows(arrivers, layer, addition.stamp);
    return addition.stamp.lanes == 0;
  });
}

void check_additions_are_anchored(Mbarrier& barrier) {
  Launch& launch = barrier.block->cluster->launch;
  if (!barrier.loose.empty() && !launch.has_deferred())
    launch.defer(finding(
        Finding::race,
        cat("phase ", barrier.phase, " of ", name_of(barrier, barrier.loose[0].pc),
            " can end before it is told of a copy"),
        {"notice " + site_of(barrier, barrier.loose[0]),
         "follow it with an arrival by the same thread, or with a barrier and then an arrival"}));
  barrier.loose.clear();
}

void end_phase_if_complete(Mbarrier& barrier, const Use& use) {
  if (barrier.pending != 0 || barrier.bytes > 0) return;
  if (barrier.bytes < 0)
    fail(Finding::race,
         cat(name_of(barrier, use.pc), " gets ", -barrier.bytes,
             " more bytes than it expects, so a wait can pass early"),
         {"signal " + site_of(barrier, use), "arrival " + site_of(barrier, barrier.last_arrival),
          "expect every byte that the phase's copies deliver, multicast from other blocks too"});
  check_no_waiter_is_lapped(barrier);
  check_additions_are_anchored(barrier);
  barrier.waiters.clear();
  barrier.completed = barrier.gathering;
  ++barrier.phase;
  barrier.pending = barrier.expected;
}

void count_arrivals(Mbarrier& barrier, const Use& use, int64_t count) {
  if (count > barrier.pending)
    fail(Finding::race,
         cat(name_of(barrier, use.pc), " gets ", counted(count, "arrival"), " at ",
             describe_state(barrier)),
         {"arrival " + site_of(barrier, use), "set-up " + site_of(barrier, barrier.set_up),
          "initialize the barrier with the number of arrivals in each phase"});
  barrier.pending -= count;
  barrier.last_arrival = use;
  end_phase_if_complete(barrier, use);
}

void record_use(Warp& warp, const Instruction& in, Lanes lanes, const Place& place) {
  if (!warp.checks) return;
  Access access = access_by(warp, in, lanes, false);
  access.record.via = Via::barrier_use;
  access.record.strong = false;
  touch(access, place, barrier_bytes);
}

Place place_of(Mbarrier& barrier) {
  Block& block = *barrier.block;
  return {block.memory + barrier.address, block.shadow.get(), &block};
}

/// Calls `visit(barrier, lanes)` for each barrier that operand `address` names, unless one of them
/// is not initialized.
template <class Visit>
Step for_each_barrier(Warp& warp, const Instruction& in, int address, Lanes lanes, Visit visit) {
  std::array<std::pair<Mbarrier*, Lanes>, warp_size> groups;
  size_t count = 0;
  const Word* addresses = warp.row(in, address);
  while (lanes != 0) {
    const int first = first_lane(lanes);
    Lanes group = 0;
    for (const int lane : each(lanes))
      if (addresses[lane] == addresses[first]) group |= lane_bit(lane);
    lanes &= ~group;
    groups[count] = {find_mbarrier(warp, in, group, in.space, warp.address(in, address, first)),
                     group};
    if (groups[count++].first == nullptr) return Step::blocked;
  }
  for (const auto& [barrier, group] : std::span(groups).first(count)) visit(*barrier, group);
  return Step::next;
}

int64_t count_operand(Warp& warp, const Instruction& in, int operand, int lane, int64_t least) {
  const int64_t count = static_cast<uint32_t>(warp.row(in, operand)[lane]);
  if (count < least || count > max_count)
    refuse_step(
        warp, in, lane,
        cat("an mbarrier's count must be from ", least, " to ", max_count, ", not ", count));
  return count;
}

// Operands: the address, and for init the count.
Step initialize(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const Place place = locate_shared(
        warp, in, lane, {in.space, warp.address(in, 0, lane), barrier_bytes, barrier_bytes, true});
    Access access = access_by(warp, in, lane_bit(lane), true);
    access.record.via = Via::barrier_init;
    access.record.strong = false;
    const bool valid = in.inputs == 2;
    const int64_t count = valid ? count_operand(warp, in, 1, lane, 1) : 0;
    store(access, place, reinterpret_cast<const uint8_t*>(&count), barrier_bytes);
    Mbarrier& barrier = place.owner->mbarriers[place.owner->offset_of(place.data)];
    warp.cluster->complete_copies(&barrier);
    barrier = {.block = place.owner,
               .address = place.owner->offset_of(place.data),
               .valid = valid,
               .expected = count,
               .pending = count,
               .actor = barrier.actor != 0 ? barrier.actor : warp.cluster->new_actor(),
               .copies = barrier.copies,
               .set_up = {warp.stamp(lane_bit(lane)), warp.pc_of(in)},
               .last_arrival = {warp.stamp(lane_bit(lane)), warp.pc_of(in)}};
  }
  return Step::next;
}

void release_to(Mbarrier& barrier, Warp& warp, const Instruction& in, Lanes lanes) {
  Mbarrier::Clocks& clocks = barrier.gathering;
  const bool remote = barrier.block != warp.block;
  if (!remote && releases(in.order)) return warp.release(lanes, clocks.near);
  Clock published;
  if (releases(in.order) && in.scope >= Scope::cluster) warp.release(lanes, published);
  for (int scope = remote; scope < 3; ++scope) warp.fenced[scope].collect(lanes, published);
  warp.release_weakly(lanes, clocks.near, releases(in.order) ? Layer::freed : Layer::reached);
  clocks.near.join_weakly(published, Layer::freed);
  (remote && warp.launch->options.strict ? clocks.far : clocks.near).join(published);
}

// Operands: the state, the address, and a count of arrivals or bytes.
Step arrive(Warp& warp, const Instruction& in, Lanes lanes) {
  return for_each_barrier(warp, in, 1, lanes, [&](Mbarrier& barrier, Lanes group) {
    // If it waits only for bytes, this arrival belongs to the next phase.
    if (barrier.pending == 0) warp.cluster->complete_copies(&barrier);
    record_use(warp, in, group, place_of(barrier));
    const Use use{warp.stamp(group), warp.pc_of(in)};
    if (warp.checks) {
      check_last_phase_was_seen(barrier, warp, use);
      anchor_additions(barrier, warp, group);
      release_to(barrier, warp, in, group);
    }
    int64_t count = 0;
    for (const int lane : each(group)) {
      const int64_t operand = count_operand(warp, in, 2, lane, in.flags & expects_bytes ? 0 : 1);
      if (in.flags & expects_bytes) barrier.bytes += operand;
      warp.row(in, 0)[lane] = barrier.phase | static_cast<Word>(barrier.pending - count) << 32;
      count += in.flags & expects_bytes ? 1 : operand;
    }
    if (in.flags & drops) barrier.expected -= count;
    count_arrivals(barrier, use, count);
  });
}

// expect_tx, or with `mode` complete_tx.
Step count_bytes(Warp& warp, const Instruction& in, Lanes lanes) {
  return for_each_barrier(warp, in, 0, lanes, [&](Mbarrier& barrier, Lanes group) {
    record_use(warp, in, group, place_of(barrier));
    const Use use{warp.stamp(group), warp.pc_of(in)};
    if (warp.checks && in.mode == 0) barrier.loose.push_back(use);
    if (warp.checks) warp.release_weakly(group, barrier.gathering.near, Layer::reached);
    for (const int lane : each(group))
      barrier.bytes += count_operand(warp, in, 1, lane, 0) * (in.mode != 0 ? -1 : 1);
    end_phase_if_complete(barrier, use);
  });
}

void acquire_from(Mbarrier& barrier, Warp& warp, const Instruction& in, Lanes lanes) {
  record_use(warp, in, lanes, place_of(barrier));
  warp.has_waited = true;
  const auto own = std::find_if(barrier.waiters.begin(), barrier.waiters.end(),
                                [&](const Use& use) { return use.stamp.warp == warp.id; });
  // These stay two statements: g++ 11 miscompiles an assignment to this conditional.
  Use& use = own != barrier.waiters.end() ? *own : barrier.waiters.emplace_back();
  use = {warp.stamp(lanes), warp.pc_of(in)};
  const auto learn = [&](const Clock& clock, Scope needed) {
    if (clock.empty()) return;
    if (acquires(in.order) && in.scope >= needed) return warp.acquire(lanes, clock);
    warp.unfenced[static_cast<int>(needed)].of(lanes, warp.live).join(clock);
    warp.clocks.of(lanes, warp.live).join_weakly(clock, Layer::reached);
  };
  learn(barrier.completed.near, Scope::block);
  learn(barrier.completed.far, Scope::cluster);
}

// Operands: the result, the address, and a parity or a state, whose low bit is one.
Step test_phase(Warp& warp, const Instruction& in, Lanes lanes) {
  Step step = Step::next;
  const Step found = for_each_barrier(warp, in, 1, lanes, [&](Mbarrier& barrier, Lanes group) {
    if (barrier.block != warp.block)
      refuse_step(warp, in, first_lane(group), "a thread cannot wait on another block's mbarrier");
    const Lanes odd = warp.true_lanes(in.operands[2].row);
    const Lanes passed = group & (barrier.phase % 2 == 0 ? odd : ~odd);
    for (const int lane : each(group)) warp.row(in, 0)[lane] = passed >> lane & 1;
    if (passed != 0 && warp.checks) acquire_from(barrier, warp, in, passed);
    if (passed == group) return;
    warp.block_on(in, Wait::Kind::mbarrier, barrier.block->rank << rank_shift | barrier.address);
    step = Step::polled;
  });
  return found == Step::blocked ? found : step;
}

Step pending_count(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) warp.row(in, 0)[lane] = warp.row(in, 1)[lane] >> 32;
  return Step::next;
}

}  // namespace

Mbarrier* find_mbarrier(Warp& warp, const Instruction& in, Lanes lanes, Space space, Word address) {
  const Place place =
      locate_shared(warp, in, first_lane(lanes), {space, address, barrier_bytes, barrier_bytes});
  const uint32_t offset = place.owner->offset_of(place.data);
  const auto found = place.owner->mbarriers.find(offset);
  if (found != place.owner->mbarriers.end() && found->second.valid) return &found->second;
  record_use(warp, in, lanes, place);
  warp.block_on(in, Wait::Kind::mbarrier, place.owner->rank << rank_shift | offset);
  return nullptr;
}

Stamp begin_copy(Warp& warp, const Instruction& in, int lane, Mbarrier& barrier, uint32_t bytes) {
  const Stamp stamp{warp.cluster->index, ++barrier.copies, lane_bit(lane), barrier.actor, warp.id};
  warp.cluster->completions.push_back({.barrier = &barrier,
                                       .copy = {stamp, warp.pc_of(in)},
                                       .bytes = bytes,
                                       .round = warp.cluster->rounds});
  if (!warp.checks) return stamp;
  Access use = access_by(warp, in, lane_bit(lane), false);
  use.record = Record{.stamp = stamp, .pc = warp.pc_of(in), .via = Via::barrier_use};
  touch(use, place_of(barrier), barrier_bytes);
  warp.release_weakly(lane_bit(lane), barrier.gathering.near, Layer::reached);
  return stamp;
}

void arrive_after(Warp& warp, const Instruction& in, const Stamp& stamp, Mbarrier& barrier) {
  warp.cluster->completions.push_back({.barrier = &barrier,
                                       .copy = {stamp, warp.pc_of(in)},
                                       .arrivals = 1,
                                       .round = warp.cluster->rounds});
  if (!warp.checks) return;
  record_use(warp, in, stamp.lanes, place_of(barrier));
  anchor_additions(barrier, warp, stamp.lanes);
  warp.release(stamp.lanes, barrier.gathering.near);
}

Step arrive_after_copies(Warp& warp, const Instruction& in, Lanes lanes) {
  return for_each_barrier(warp, in, 0, lanes, [&](Mbarrier& barrier, Lanes group) {
    record_use(warp, in, group, place_of(barrier));
    if (warp.checks) {
      if (in.mode == 0)
        barrier.loose.push_back({warp.stamp(group), warp.pc_of(in)});
      else
        anchor_additions(barrier, warp, group);
      warp.release_weakly(group, barrier.gathering.near, Layer::reached);
    }
    const uint32_t count = std::popcount(group);
    if (in.mode == 0) barrier.pending += count;
    warp.cluster->completions.push_back(
        {.barrier = &barrier,
         .copy = {warp.stamp(group, cp_async_queue), warp.pc_of(in)},
         .arrivals = count,
         .round = warp.cluster->rounds});
    ++warp.queues[cp_async_queue].time;
  });
}

void Cluster::complete_copies(const Mbarrier* only) {
  const auto is_due = [&](const Completion& done) {
    return only == nullptr || done.barrier == only;
  };
  for (const Completion& done : completions) {
    if (!is_due(done)) continue;
    Mbarrier& barrier = *done.barrier;
    const Stamp& stamp = done.copy.stamp;
    if (launch.options.checks)
      barrier.gathering.near.edit(Layer::ordered)
          .local.add(stamp.actor, done.arrivals > 0 ? stamp.lanes : all_lanes, stamp.time);
    barrier.bytes -= done.bytes;
    if (done.arrivals > 0)
      count_arrivals(barrier, done.copy, done.arrivals);
    else
      end_phase_if_complete(barrier, done.copy);
  }
  std::erase_if(completions, is_due);
}

bool decode_mbarrier(Decoder& d) {
  if (d.opcode != "mbarrier") return false;
  Instruction& in = d.in;
  enum { init, inval, arrives, arrives_and_drops, expect, complete, test_wait, try_wait, pending };
  const int kind = d.require_one_of({"init", "inval", "arrive", "arrive_drop", "expect_tx",
                                     "complete_tx", "test_wait", "try_wait", "pending_count"});
  const Space space = d.take_space();
  d.type({Type::b64});
  d.take_ordering(Order::acquire_release, Scope::block);
  if (in.order == Order::relaxed) d.require_sm(90);
  in.has_effect = kind < test_wait;
  if (kind == expect || kind == complete || kind == try_wait || d.has("expect_tx"))
    d.require_sm(90);
  if (kind == pending) {
    d.simple(1);
    d.emit(pending_count);
  } else if (kind >= test_wait) {
    d.take("parity");
    d.expect_operands(3, kind == try_wait ? 4 : 3);
    d.output(d[0]);
    in.space = d.address(d[1], space);
    d.input(d[2]);
    d.emit(test_phase);
  } else if (kind == arrives || kind == arrives_and_drops) {
    in.flags = (d.take("expect_tx") ? expects_bytes : 0) | (kind == arrives ? 0 : drops);
    d.take("noComplete");
    d.expect_operands(in.flags & expects_bytes ? 3 : 2, 3);
    d.output(d[0]);
    in.space = d.address(d[1], space);
    if (d.size() == 3)
      d.input(d[2]);
    else
      d.constant(1);
    d.emit(arrive);
  } else {
    d.expect_operands(kind == inval ? 1 : 2);
    in.space = d.address(d[0], space);
    if (kind != inval) d.input(d[1]);
    in.mode = kind == complete;
    d.emit(kind <= inval ? initialize : count_bytes);
  }
  return true;
}

}  // namespace kiln::sim
