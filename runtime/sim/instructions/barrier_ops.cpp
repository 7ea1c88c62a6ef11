// Warp, named and cluster barriers, and setmaxnreg.
#include "runtime/sim/checks/report.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

enum BarrierMode : uint8_t { sync, arrive, count_votes, all_votes, any_vote };

Step sync_warp(Warp& warp, const Instruction& in, Lanes lanes) {
  if (!warp.checks) return Step::next;
  const Word* members = warp.row(in, 0);
  while (lanes != 0) {
    const Lanes group = (members[first_lane(lanes)] & lanes) | lane_bit(first_lane(lanes));
    warp.synchronize(group);
    lanes &= ~group;
  }
  return Step::next;
}

void release_if_complete(Block& block, int number) {
  NamedBarrier& barrier = block.barriers[number];
  if (barrier.arrivals == 0) return;
  if (barrier.arrivals != barrier.expected) {
    // Only exited warps may be missing, and there must have been enough of them.
    if (barrier.expected > block.warps.size()) return;
    for (const Warp& warp : block.warps)
      if (warp.live != 0 && !(barrier.arrived >> warp.index & 1)) return;
    if (barrier.expected == 0) barrier.clock.join(block.exited);
  }
  for (Warp& warp : block.warps) {
    if (warp.barrier != number) continue;
    warp.barrier = -1;
    warp.barrier_votes = barrier.votes;
    warp.barrier_voters = barrier.voters;
    if (warp.checks) warp.clocks.merge().join(barrier.clock);
    warp.take_over(warp.live, barrier.relay);
  }
  barrier.arrived = barrier.arrivals = barrier.votes = barrier.voters = 0;
  barrier.clock.clear();
  barrier.relay.clear();
}

// Operands: the barrier's number, its thread count or 0, and for bar.red a predicate.
Step arrive_at_barrier(Warp& warp, const Instruction& in, Lanes lanes) {
  const int lane = first_lane(lanes);
  const uint32_t number = warp.row(in, 0)[lane], threads = warp.row(in, 1)[lane];
  Block& block = *warp.block;
  Launch& launch = *warp.launch;
  if (number >= block.barriers.size() || threads % warp_size != 0)
    refuse_step(warp, in, lane,
                cat("barrier ", number, " for ", threads,
                    " threads: the number must be below 16, and the count a multiple of 32"));
  NamedBarrier& barrier = block.barriers[number];
  const auto or_all = [&](uint32_t warps) { return warps != 0 ? warps : launch.block_warps; };
  if (barrier.arrivals == 0) {
    barrier.expected = threads / warp_size;
    barrier.first = warp.stamp(lanes);
    barrier.first_pc = warp.pc_of(in);
  } else if (or_all(barrier.expected) != or_all(threads / warp_size)) {
    fail(Finding::deadlock, cat("threads disagree on the count of barrier ", number),
         {cat(or_all(barrier.expected) * warp_size, " threads ",
              describe_site(launch, barrier.first_pc, barrier.first)),
          cat(or_all(threads / warp_size) * warp_size, " threads ", describe_step(warp, in, lane)),
          "give every arrival the same count, or use another barrier"});
  } else if ((barrier.arrived >> warp.index & 1) && warp.checks && !launch.has_deferred()) {
    launch.defer(finding(Finding::race,
                         cat("a warp arrives twice in one round of barrier ", number),
                         {"first arrival " + describe_site(launch, barrier.first_pc, barrier.first),
                          "second arrival " + describe_step(warp, in, lane),
                          "wait for the other side to pass the barrier before arriving again"}));
  }
  barrier.arrived |= 1U << warp.index;
  ++barrier.arrivals;
  if (in.mode >= count_votes) {
    barrier.votes += std::popcount(warp.true_lanes(in.operands[2].row) & lanes);
    barrier.voters += std::popcount(lanes);
  }
  if (warp.checks) warp.release(lanes, barrier.clock);
  warp.hand_over(lanes, barrier.relay);
  if (in.mode != arrive) warp.barrier = number;
  release_if_complete(block, number);
  return Step::next;
}

Step wait_at_barrier(Warp& warp, const Instruction& in, Lanes lanes) {
  if (warp.barrier >= 0) return warp.block_on(in, Wait::Kind::barrier, warp.barrier);
  const uint32_t votes = warp.barrier_votes;
  if (in.mode >= count_votes)
    for (const int lane : each(lanes))
      warp.row(in, 0)[lane] = in.mode == count_votes ? votes
                              : in.mode == all_votes ? votes == warp.barrier_voters
                                                     : votes != 0;
  return Step::next;
}

Step arrive_at_cluster(Warp& warp, const Instruction& in, Lanes lanes) {
  Cluster& cluster = *warp.cluster;
  if (const Lanes again = lanes & (warp.cluster_arrived | warp.cluster_released))
    fail(Finding::race, "a thread arrives at the cluster barrier twice with no wait between",
         {describe_step(warp, in, first_lane(again)),
          "follow each arrival with barrier.cluster.wait"});
  if (warp.checks && in.order == Order::relaxed) {
    warp.release_weakly(lanes, cluster.barrier_gathering, Layer::reached);
    for (const Scope scope : {Scope::cluster, Scope::device})
      warp.fenced[static_cast<int>(scope)].collect(lanes, cluster.barrier_gathering);
  } else if (warp.checks) {
    warp.release(lanes, cluster.barrier_gathering);
  }
  warp.cluster_arrived |= lanes;
  cluster.barrier_arrived += std::popcount(lanes);
  cluster.barrier_missing -= std::popcount(lanes);
  cluster.release_barrier_if_complete();
  return Step::next;
}

Step wait_for_cluster(Warp& warp, const Instruction& in, Lanes lanes) {
  if (lanes & ~warp.cluster_released) return warp.block_on(in, Wait::Kind::cluster_barrier);
  warp.cluster_released &= ~lanes;
  if (warp.checks) warp.acquire(lanes, warp.cluster->barrier_completed);
  return Step::next;
}

Step set_register_count(Warp& warp, const Instruction& in, Lanes) {
  const int64_t wanted = (int64_t{in.target} - warp.register_count) * warp_size;
  if (wanted > warp.block->spare_registers)
    return warp.block_on(in, Wait::Kind::registers, in.target);
  warp.block->spare_registers -= wanted;
  warp.register_count = in.target;
  return Step::next;
}

Step follow_last_launch(Warp& warp, const Instruction&, Lanes lanes) {
  warp.clocks.of(lanes, warp.live)
      .edit(Layer::ordered)
      .local.add(warp.cluster->last_launch, all_lanes, 1);
  return Step::next;
}

void decode_cluster_barrier(Decoder& d) {
  d.require_sm(90);
  d.expect_operands(0);
  const bool arrives = d.require_one_of({"wait", "arrive"}) == 1;
  d.take_ordering(Order::acquire_release, Scope::cluster);
  if (d.take("aligned")) d.in.meeting = Meeting::live;
  d.emit(arrives ? arrive_at_cluster : wait_for_cluster);
}

void decode_named_barrier(Decoder& d) {
  Instruction& in = d.in;
  d.take("cta");
  const bool aligned = d.take("aligned") || d.opcode == "bar";
  in.mode = d.require_one_of({"sync", "arrive", "red"});
  const bool votes = in.mode == count_votes;
  if (votes) {
    in.mode += d.require_one_of({"popc", "and", "or"});
    d.type({Type::u32, Type::pred});
  }
  const size_t least = votes ? 3 : 1;
  d.expect_operands(least + (in.mode == arrive), least + 1);
  d.input(d[votes]);
  if (d.size() > least)
    d.input(d[votes + 1]);
  else
    d.constant(0);
  if (votes) d.input(d[d.size() - 1], Type::pred);
  in.meeting = aligned ? Meeting::live : Meeting::live_anywhere;
  d.emit(arrive_at_barrier);
  if (in.mode == arrive) return;
  if (votes) d.output(d[0]);
  in.meeting = Meeting::none;
  d.emit(wait_at_barrier);
}

}  // namespace

void Block::release_abandoned_barriers() {
  for (size_t number = 0; number < barriers.size(); ++number) release_if_complete(*this, number);
}

void Cluster::release_barrier_if_complete() {
  if (barrier_missing != 0 || barrier_arrived == 0) return;
  barrier_arrived = 0;
  for (const Block& block : blocks) barrier_gathering.join(block.exited);
  std::swap(barrier_completed, barrier_gathering);
  barrier_gathering.clear();
  for (Warp& warp : warps) {
    warp.cluster_released = std::exchange(warp.cluster_arrived, 0);
    barrier_missing += std::popcount(warp.live);
  }
}

bool decode_barrier(Decoder& d) {
  if (d.opcode == "bar" && d.take("warp")) {
    d.require("sync");
    d.expect_operands(1);
    d.input(d[0]);
    d.in.meeting = Meeting::members_anywhere;
    d.emit(sync_warp);
  } else if (d.opcode == "bar" || d.opcode == "barrier") {
    d.in.has_effect = true;
    if (d.take("cluster"))
      decode_cluster_barrier(d);
    else
      decode_named_barrier(d);
  } else if (d.opcode == "setmaxnreg") {
    d.require_specific({90, 100, 103, 120});
    d.require_one_of({"inc", "dec"});
    d.require("sync");
    d.require("aligned");
    d.type({Type::u32});
    d.expect_operands(1);
    const Word count = d.immediate(d[0]);
    if (count < 24 || count > 256 || count % 8 != 0)
      d.refuse("the count must be a multiple of 8 from 24 to 256");
    d.in.target = count;
    d.in.meeting = Meeting::live;
    d.in.has_effect = d.program.sets_registers = true;
    d.emit(set_register_count);
  } else if (d.opcode == "griddepcontrol") {
    d.require_sm(90);
    d.expect_operands(0);
    d.emit(d.require_one_of({"wait", "launch_dependents"}) == 0 ? follow_last_launch : do_nothing);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::sim
