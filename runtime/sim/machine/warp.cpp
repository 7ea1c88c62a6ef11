// Runs a warp. Lanes that branch apart become separate paths. The path at the lowest instruction
// runs first, which lets the others catch up with it, and paths that meet become one again.
#include <algorithm>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/machine/machine.h"

namespace kiln::sim {
namespace {

constexpr int steps_per_turn = 4096;

/// The count that the assembler gives a kernel which uses setmaxnreg: the most that fits.
uint32_t entry_registers(const Launch& launch) {
  const LaunchBounds& bounds = launch.program.bounds;
  if (bounds.max_registers != 0) return round_up(bounds.max_registers, 8);
  const uint64_t threads =
      uint64_t{launch.block_warps} * warp_size * std::max(bounds.min_blocks, 1U);
  return std::min<uint64_t>(registers_per_sm / threads / 8 * 8, 256);
}

}  // namespace

void Warp::start() {
  const Program& program = launch->program;
  if (registers.empty()) {
    registers.resize(size_t{program.rows + 1} * warp_size);
    local_bytes = program.local_bytes;
    local_memory.resize(size_t{local_bytes} * warp_size);
    for (const auto& [index, value] : program.constants) std::fill_n(row(index), warp_size, value);
  }
  for (const SpecialRow& special : program.specials)
    for (int lane = 0; lane < warp_size; ++lane)
      row(special.row)[lane] = special.value(*this, lane, special.argument);

  live = low_bits(std::min<uint32_t>(launch->block_threads - index * warp_size, warp_size));
  paths.assign(1, {.lanes = live});
  steps = clock_reads = poll_count = 0;
  last_printed.clear();
  set_aside.clear();
  barrier = -1;
  halted = false;
  cluster_arrived = cluster_released = 0;
  register_count = entry_registers(*launch);
  time = 1;
  has_waited = false;
  clocks.clear();
  for (LaneClocks& some : fenced) some.clear();
  for (LaneClocks& some : unfenced) some.clear();
  queues = {};
  tensor = {};
  follow_last_launch = 0;
  poison.reset();
  if (program.uses_wgmma) {
    wgmma = {};
    if (checks) wgmma.registers.resize(program.rows);
  }
}

bool Warp::repeats_poll(Word fingerprint) {
  const auto end = polls.begin() + std::min<size_t>(poll_count, polls.size());
  if (std::find(polls.begin(), end, fingerprint) != end) return true;
  polls[poll_count++ % polls.size()] = fingerprint;
  return false;
}

void Warp::split(size_t path, Lanes lanes, uint32_t pc) {
  if (lanes == 0) return;
  paths[path].lanes &= ~lanes;
  paths.push_back({pc, lanes, false, paths[path].wait});
}

/// Narrows `lanes` to those that have met all whom `in` makes them wait for, and leaves only them
/// in the path. Returns false if there are none.
bool Warp::gather(size_t path, const Instruction& in, Lanes& lanes) {
  const uint32_t pc = paths[path].pc;
  const Word* members = row(in, in.outputs + std::max<int>(in.inputs, 1) - 1);
  const auto needed_by = [&](int lane) -> Lanes {
    if (in.meeting == Meeting::whole) return all_lanes;
    return in.meeting >= Meeting::live ? live : members[lane] & live;
  };
  if (lanes == all_lanes) return true;
  split(path, paths[path].lanes & ~lanes, pc + 1);

  const auto is_twin = [&](const Path& other) {
    const Instruction& at = launch->program.code[other.pc];
    return (in.meeting == Meeting::members_anywhere || in.meeting == Meeting::live_anywhere) &&
           other.pc != pc && other.stalled && other.wait.kind == Wait::Kind::lanes &&
           other.wait.pc == other.pc && at.run == in.run &&
           (other.lanes & needed_by(first_lane(lanes))) != 0;
  };
  Lanes present = lanes, ready = 0;
  for (const Path& other : paths)
    if (is_twin(other)) present |= other.lanes;
  for (const int lane : each(lanes))
    if ((needed_by(lane) & ~present) == 0) ready |= lane_bit(lane);
  if (ready == 0) {
    block_on(in, Wait::Kind::lanes, needed_by(first_lane(lanes)) & ~present);
    return false;
  }
  for (Path& other : paths)
    if (is_twin(other)) other = {other.pc + 1, other.lanes};
  split(path, lanes & ~ready, pc);
  lanes = ready | (present & ~lanes);
  return true;
}

/// Any `.sync` instruction tells its lanes that the others' waits are over, and orders no memory.
void Warp::note_meeting(Lanes lanes) {
  clocks.of(lanes, live).edit(Layer::reached).local.add(actor(), lanes, time++);
  has_waited = lanes != live;
}

void Warp::exit_lanes(const Instruction& in, Lanes lanes) {
  if (checks) release(lanes, block->exited);
  block->last_exit = {stamp(lanes), pc_of(in)};
  live &= ~lanes;
  acted = true;
  cluster->barrier_missing -= std::popcount(lanes & ~cluster_arrived);
  cluster->release_barrier_if_complete();
  if (live != 0) return;
  --block->live_warps;
  block->release_abandoned_barriers();
  if (block->live_warps != 0) return;
  --cluster->live_blocks;
  block->check_exit();
}

/// Runs one path until it waits, branches apart, or reaches another. Returns whether it polled.
bool Warp::run_path(size_t path, int& budget) {
  const Instruction* code = launch->program.code.data();
  const size_t path_count = paths.size();
  uint32_t pc = paths[path].pc, limit = UINT32_MAX;
  for (const Path& other : paths)
    if (other.pc > pc) limit = std::min(limit, other.pc);

  while (pc < limit && budget > 0 && paths.size() == path_count) {
    const Instruction& in = code[pc];
    const Lanes present = paths[path].lanes;
    Lanes lanes = present;
    if (in.guard != 0) {
      lanes &= in.guard_negated ? ~true_lanes(in.guard) : true_lanes(in.guard);
      // A reduction in part of a warp may well branch on shuffled values that it never uses.
      if (poison.active() &&
          (in.has_effect || (in.run == nullptr && poison[in.guard].origin.byte != nullptr)))
        require_defined(*this, in, in.guard, present, "decides a branch");
    }
    --budget;
    if (lanes == 0) {
      ++pc;
      continue;
    }
    if (in.run == nullptr) {
      if (in.op == Op::branch) {
        split(path, present & ~lanes, pc + 1);
        pc = in.target;
        if (paths.size() == 1) continue;
      } else if (in.op == Op::jump) {
        for (const int lane : each(lanes)) split(path, lane_bit(lane), row(in, 0)[lane]);
        ++pc;
      } else {
        paths[path].lanes &= ~lanes;
        exit_lanes(in, lanes);
        for (Path& other : paths) other.stalled = false;  // They may have waited for these.
        ++pc;
      }
      break;
    }

    Step step = Step::blocked;
    paths[path].pc = pc;
    if (in.meeting == Meeting::none || gather(path, in, lanes)) {
      if (has_waited && in.meeting != Meeting::none) note_meeting(lanes);
      if (in.touches_wgmma && checks) touch_wgmma_registers(*this, in, lanes);
      if (poison.active()) spread_poison(*this, in, lanes);
      step = in.run(*this, in, lanes);
    }
    if (step != Step::blocked) {
      ++pc;
      if (in.has_effect) {
        acted = true;
        poll_count = 0;
      }
    }
    if (step == Step::next) continue;
    budget += step == Step::blocked;
    paths[path].pc = pc;
    paths[path].stalled = true;
    paths[path].wait = wait;
    return step == Step::polled;
  }
  paths[path].pc = pc;
  return false;
}

Turn Warp::run() {
  int budget = steps_per_turn;
  bool polled = false;
  acted = false;
  for (Path& path : paths) path.stalled = false;
  while (budget > 0) {
    if (paths.size() > 1) {
      std::sort(paths.begin(), paths.end(),
                [](const Path& a, const Path& b) { return a.pc < b.pc; });
      for (size_t i = paths.size() - 1; i > 0; --i) {
        Path &kept = paths[i - 1], &merged = paths[i];
        if (kept.pc != merged.pc || merged.lanes == 0) continue;
        kept.lanes |= std::exchange(merged.lanes, 0);
        kept.stalled &= merged.stalled;
      }
    }
    std::erase_if(paths, [](const Path& path) { return path.lanes == 0; });
    const auto next =
        std::find_if(paths.begin(), paths.end(), [](const Path& path) { return !path.stalled; });
    if (next == paths.end()) break;
    polled |= run_path(next - paths.begin(), budget);
  }
  if (!acted && budget > 0 && (polled || budget == steps_per_turn)) return Turn::idle;
  steps += steps_per_turn - budget;
  std::erase_if(paths, [](const Path& path) { return path.lanes == 0; });
  if (steps > launch->options.step_limit && live != 0) report_step_limit(*this);
  return Turn::progressed;
}

void CopyQueue::wait(Lanes lanes, uint32_t newest_left) {
  std::array<uint32_t, warp_size> newer{};
  for (auto group = groups.rbegin(); group != groups.rend(); ++group)
    for (const int lane : each(group->first & lanes)) {
      if (newer[lane]++ < newest_left) continue;
      done[lane] = std::max(done[lane], group->second);
      group->first &= ~lane_bit(lane);
    }
  std::erase_if(groups, [](const auto& group) { return group.first == 0; });
}

Stamp Warp::stamp(Lanes lanes, Queue queue) {
  queues[queue].issuers |= lanes;
  return {cluster->index, queues[queue].time, lanes, actor(queue), id};
}

Lanes Warp::knows(Lanes viewers, Layer layer, const Stamp& stamp) const {
  Lanes known = clocks.lanes(viewers, layer, stamp, cluster->index);
  if (layer != Layer::ordered || stamp.cluster != cluster->index ||
      stamp.actor / actors_per_warp != id)
    return known;
  if (stamp.actor == actor()) return known | viewers;
  for (const int lane : each(viewers & stamp.lanes & ~known))
    if (queues[stamp.actor - actor() - 1].done[lane] >= stamp.time) known |= lane_bit(lane);
  return known;
}

void Warp::release(Lanes lanes, Clock& out) {
  if ((live & ~lanes) == 0) lanes = all_lanes;
  clocks.collect(lanes, out);
  Times& times = out.edit(Layer::ordered).local;
  times.add(actor(), lanes, time++);
  for (int index = 0; index < queue_count; ++index) {
    const CopyQueue& queue = queues[index];
    for (Lanes rest = lanes & queue.issuers; rest != 0;) {
      const uint32_t done = queue.done[first_lane(rest)];
      Lanes alike = ~queue.issuers;  // They have nothing to wait for.
      for (const int lane : each(rest))
        if (queue.done[lane] == done) alike |= lane_bit(lane);
      times.add(actor(static_cast<Queue>(index)), alike, done);
      rest &= ~alike;
    }
  }
}

void Warp::release_weakly(Lanes lanes, Clock& out, Layer layer) {
  cluster->scratch.clear();
  release(lanes, cluster->scratch);
  out.join_weakly(cluster->scratch, layer);
}

void Warp::synchronize(Lanes lanes) {
  if (!checks) return;
  cluster->scratch.clear();
  release(lanes, cluster->scratch);
  ((live & ~lanes) == 0 ? clocks.merge() : clocks.of(lanes, live)).join(cluster->scratch);
  cluster->scratch_relay.clear();
  hand_over(lanes, cluster->scratch_relay);
  take_over(lanes, cluster->scratch_relay);
}

void Warp::hand_over(Lanes lanes, FenceRelay& relay) const {
  if (launch->options.strict) return;
  fenced.back().collect(lanes, relay.fenced);
  unfenced.back().collect(lanes, relay.unfenced);
}

void Warp::take_over(Lanes lanes, const FenceRelay& relay) {
  if (!relay.fenced.empty()) fenced.back().of(lanes, live).join(relay.fenced);
  if (!relay.unfenced.empty()) unfenced.back().of(lanes, live).join(relay.unfenced);
}

}  // namespace kiln::sim
