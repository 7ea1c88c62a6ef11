#include <algorithm>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/machine/machine.h"

namespace kiln::sim {
namespace {

// Copies end as late as they can, as slow memory would have it: when no warp can go on, or after
// this many rounds.
constexpr uint64_t max_copy_rounds = 64;

/// A value that is read too early can send a warp anywhere. The others then run on, since the write
/// that it raced with makes the better report.
Turn run_or_halt(Warp& warp) {
  try {
    return warp.run();
  } catch (const Error& error) {
    if (!warp.launch->has_deferred() || is_about_order(error)) throw;
    warp.halted = true;
    return Turn::progressed;
  }
}

}  // namespace

std::array<uint32_t, 3> Launch::block_id(uint32_t cluster, uint32_t rank) const {
  const auto& [grid, shape] = std::tie(config.grid, config.cluster);
  const auto outer =
      unflatten(cluster, {grid[0] / shape[0], grid[1] / shape[1], grid[2] / shape[2]});
  const auto inner = unflatten(rank, shape);
  return {outer[0] * shape[0] + inner[0], outer[1] * shape[1] + inner[1],
          outer[2] * shape[2] + inner[2]};
}

Cluster::Cluster(Launch& launch)
    : launch(launch),
      blocks(launch.cluster_size),
      warps(size_t{launch.cluster_size} * launch.block_warps) {
  for (uint32_t rank = 0; rank < blocks.size(); ++rank) {
    Block& block = blocks[rank];
    block.cluster = this;
    block.rank = rank;
    block.warps = std::span(warps).subspan(size_t{rank} * launch.block_warps, launch.block_warps);
    const uint32_t bytes =
        launch.tensor_start() +
        (launch.program.tensor_group != 0 ? tensor_lanes * tensor_columns * sizeof(uint32_t) : 0);
    block.storage.resize(bytes + Shadow::cell_bytes);
    block.memory = reinterpret_cast<uint8_t*>(
        round_up(reinterpret_cast<Word>(block.storage.data()), Shadow::cell_bytes));
    if (launch.options.checks) {
      block.defined.resize(bytes / Shadow::cell_bytes + 1);
      block.shadow = std::make_unique<Shadow>(block.memory, bytes, block.defined.data(), false);
    }
    for (Warp& warp : block.warps) {
      warp.launch = &launch;
      warp.cluster = this;
      warp.block = &block;
      warp.index = &warp - block.warps.data();
      warp.id = &warp - warps.data();
      warp.checks = launch.options.checks;
    }
  }
}

void Cluster::start(uint32_t cluster_index) {
  index = cluster_index;
  live_blocks = blocks.size();
  actors = warps.size() * actors_per_warp;
  last_launch = new_actor();
  completions.clear();
  flags.clear();
  traffic.assign(launch.traffic.size(), {});
  barrier_arrived = 0;
  barrier_missing = blocks.size() * launch.block_threads;
  barrier_gathering.clear();
  for (Block& block : blocks) {
    block.id = launch.block_id(index, block.rank);
    block.live_warps = block.warps.size();
    block.spare_registers = 0;
    // A NaN in each float type, so that using unwritten memory shows even with the checks off.
    std::fill(block.storage.begin(), block.storage.end(), 0xFF);
    std::fill(block.defined.begin(), block.defined.end(), 0);
    std::fill_n(block.memory, shared_start, 0);
    std::fill_n(block.defined.begin(),
                std::min<size_t>(block.defined.size(), shared_start / Shadow::cell_bytes), 0xFFFF);
    if (block.shadow) block.shadow->clear();
    block.poison_origins.clear();
    for (NamedBarrier& barrier : block.barriers) {
      barrier.arrived = barrier.arrivals = barrier.votes = barrier.voters = 0;
      barrier.clock.clear();
      barrier.relay.clear();
    }
    block.mbarriers.clear();
    if (launch.program.uses_wgmma)
      for (Warpgroup& group : block.warpgroups) group = {.actor = new_actor()};
    block.tensor_memory = {};
    block.exited.clear();
    block.visitors.clear();
    for (Warp& warp : block.warps) warp.start();
  }
}

uint16_t Cluster::new_actor() {
  if (actors == UINT16_MAX) throw Error("the simulator allows a cluster at most 60,000 mbarriers");
  return actors++;
}

Turn Cluster::run_round() {
  Turn result = Turn::idle;
  for (Warp& warp : warps)
    if (warp.live != 0 && !warp.halted && run_or_halt(warp) == Turn::progressed)
      result = Turn::progressed;
  // In an endless loop all warps would near the step limit together, so the first is hurried on.
  const auto first = std::find_if(warps.begin(), warps.end(),
                                  [](const Warp& warp) { return warp.live != 0 && !warp.halted; });
  if (first != warps.end() && first->steps > launch.options.step_limit / 16)
    for (uint32_t turn = 1; turn < launch.block_warps && first->live != 0 && !first->halted;
         ++turn) {
      if (run_or_halt(*first) == Turn::idle) break;
      result = Turn::progressed;
    }
  ++rounds;
  if (completions.empty() ||
      (result == Turn::progressed && rounds - completions.front().round < max_copy_rounds))
    return result;
  complete_copies();
  return Turn::progressed;
}

bool Block::holds(uint32_t offset, uint64_t bytes) const {
  const Launch& launch = cluster->launch;
  if (offset >= launch.program.dynamic_shared_start) return offset + bytes <= launch.shared_end();
  if (offset < shared_start)
    return launch.program.uses_scratch && offset >= reserved_scratch &&
           offset + bytes <= shared_start;
  const std::vector<Symbol>& variables = launch.program.shared_variables;
  const auto found = std::partition_point(variables.begin(), variables.end(), [&](const Symbol& s) {
    return s.offset + s.bytes <= offset;
  });
  return found != variables.end() && offset >= found->offset &&
         offset + bytes <= found->offset + found->bytes;
}

void Block::admit(const Access& access, const uint8_t* byte) {
  const Record& record = access.record;
  const Warp& warp = *access.warp;
  if (warp.block != this) {
    if (live_warps == 0) report_late_visit(*this, record, byte);
    const bool started = std::any_of(warps.begin(), warps.end(), [&](const Warp& own) {
      const Stamp first{cluster->index, 1, all_lanes, own.actor()};
      Lanes known = 0;
      for (const Layer layer : {Layer::ordered, Layer::freed, Layer::reached})
        known |= warp.knows(record.stamp.lanes, layer, first);
      return known != 0;
    });
    if (!started) report_early_visit(*this, record, byte);
  }
  visitors[uint64_t{record.stamp.actor} << 32 | record.stamp.lanes] = {record, byte};
}

void Block::check_exit() const {
  if (tensor_memory.held != 0) {
    const Mbarrier::Use& use = tensor_memory.last_allocation;
    fail(Finding::deadlock,
         cat("a block exits with ", 32 * std::popcount(tensor_memory.held),
             " columns of tensor memory still allocated, which later blocks would wait for"),
         {"allocation " + describe_site(cluster->launch, use.pc, use.stamp),
          "exit " + describe_site(cluster->launch, last_exit.pc, last_exit.stamp),
          "free them with tcgen05.dealloc"});
  }
  for (const auto& [key, visit] : visitors) {
    Record record = visit.first;
    for (const Layer layer : {Layer::ordered, Layer::freed, Layer::reached})
      record.stamp.lanes &= ~exited.lanes(layer, record.stamp, cluster->index);
    if (record.stamp.lanes != 0) report_late_visit(*this, record, visit.second);
  }
}

}  // namespace kiln::sim
