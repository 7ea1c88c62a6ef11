#include "runtime/sim/checks/report.h"

#include <algorithm>
#include <charconv>
#include <functional>

namespace kiln::sim {
namespace {

constexpr size_t max_deadlock_lines = 8;
constexpr size_t max_callers = 3;

std::string point(const std::array<uint32_t, 3>& id, const std::array<uint32_t, 3>& extents) {
  if (extents[2] > 1) return cat("(", id[0], ",", id[1], ",", id[2], ")");
  return extents[1] > 1 ? cat("(", id[0], ",", id[1], ")") : cat(id[0]);
}

std::string block_name(const Block& block) {
  return "block " + point(block.id, block.cluster->launch.config.grid);
}

/// "gemm.h:3 from gemm.cpp:14", or else "PTX line 80".
std::string source_of(const Program& program, uint32_t pc) {
  std::string place;
  for (const SourceLocation& frame : frames(program, pc)) {
    const std::string& path = program.files.at(frame.file);
    place += cat(place.empty() ? "" : " from ", path.substr(path.rfind('/') + 1), ":", frame.line);
  }
  return place.empty() ? cat("PTX line ", program.sources[pc].ptx_line) : place;
}

/// "at gemm.cpp:14 by WHO (ld.shared.f32, PTX line 80)".
std::string describe_line(const Program& program, uint32_t pc, const std::string& who) {
  const InstructionSource& source = program.sources[pc];
  return cat("at ", source_of(program, pc), " by ", who, " (", program.mnemonics[source.mnemonic],
             frames(program, pc).empty() ? "" : cat(", PTX line ", source.ptx_line), ")");
}

/// The lines that set what a barrier is owed.
std::string history_of(const Program& program, const Mbarrier& barrier) {
  const uint32_t set_up = barrier.set_up.pc, arrival = barrier.last_arrival.pc;
  return cat(
      "it was set up at ", source_of(program, set_up), " and has had ",
      arrival == set_up ? "no arrival" : cat("its last arrival at ", source_of(program, arrival)));
}

std::string role_of(const Program& program, uint32_t warp) {
  for (const Role& role : program.roles)
    if (warp >= role.first_warp && warp - role.first_warp < role.warps)
      return ", role " + role.name;
  return "";
}

std::string element_of(const SharedTensor& tensor, uint32_t address, uint32_t start) {
  const uint32_t offset = swizzled(address, tensor.swizzle) - start;
  std::vector<uint64_t> coordinates, weights;
  for (const SharedTensor::Digit& digit : tensor.digits) {
    coordinates.resize(std::max<size_t>(coordinates.size(), digit.axis + 1));
    weights.resize(coordinates.size(), 1);
  }
  struct Place {
    SharedTensor::Digit digit;
    uint64_t weight;
  };
  std::vector<Place> places;
  for (const SharedTensor::Digit& digit : tensor.digits) {
    if (digit.stride != 0) places.push_back({digit, weights[digit.axis]});
    weights[digit.axis] *= digit.extent;
  }
  std::sort(places.begin(), places.end(),
            [](const Place& a, const Place& b) { return a.digit.stride > b.digit.stride; });
  uint64_t rest = offset / tensor.element_bytes;
  for (const auto& [digit, weight] : places) {
    const uint64_t value = std::min<uint64_t>(rest / digit.stride, digit.extent - 1);
    coordinates[digit.axis] += value * weight;
    rest -= value * digit.stride;
  }
  if (rest != 0) return cat("byte ", offset, " of ", tensor.name);
  std::string text;
  for (const uint64_t coordinate : coordinates) text += cat(text.empty() ? "[" : ",", coordinate);
  return tensor.name + text + (text.empty() ? "" : "]");
}

/// Tensors with different lifetimes may share bytes: take the last one declared by `pc`'s line.
const SharedTensor* tensor_at(const Program& program, uint32_t offset, uint32_t pc) {
  const std::vector<SourceLocation> lines = frames(program, pc);
  const uint32_t line = lines.empty() ? UINT32_MAX : lines.back().line;
  const SharedTensor* best = nullptr;
  for (const SharedTensor& tensor : program.shared_tensors) {
    if (offset < tensor.offset || offset - tensor.offset >= tensor.bytes) continue;
    if (best == nullptr ||
        (tensor.line <= line && (best->line > line || tensor.line >= best->line)))
      best = &tensor;
  }
  return best;
}

/// The last name in a mangled one: `tile` in `_ZZ6kernelPfE4tile`.
std::string plain_name(const std::string& name) {
  if (!name.starts_with("_Z")) return name;
  const size_t end = name.size() > 2 && name[name.size() - 2] == '_' && name.back() <= '9'
                         ? name.size() - 2
                         : name.size();
  for (size_t length = 1; length < end; ++length)
    if (std::string_view(name).substr(0, end - length).ends_with("E" + std::to_string(length)))
      return name.substr(end - length, length);
  return name;
}

std::string shared_name(const Launch& launch, uint32_t offset, uint32_t pc) {
  const Program& program = launch.program;
  const uint32_t start = program.dynamic_shared_start;
  if (offset >= start && (launch.config.shared_bytes > 0 || program.shared_variables.empty())) {
    if (offset >= launch.shared_end())
      return cat("byte ", offset - start, ", past the ", launch.config.shared_bytes,
                 " dynamic bytes,");
    if (const SharedTensor* tensor = tensor_at(program, offset - start, pc))
      return element_of(*tensor, offset, start + tensor->offset);
    const std::string& name = program.dynamic_shared_name;
    return cat("byte ", offset - start, name.empty() ? "" : " of ", plain_name(name));
  }
  const Symbol* nearest = nullptr;
  for (const Symbol& variable : program.shared_variables)
    if (nearest == nullptr ||
        offset >= (nearest->offset + nearest->bytes + variable.offset + 1) / 2)
      nearest = &variable;
  if (nearest == nullptr) return cat("byte -", start - offset);
  const int64_t byte = static_cast<int64_t>(offset) - static_cast<int64_t>(nearest->offset);
  return cat(
      "byte ", byte, " of ", plain_name(nearest->name),
      static_cast<uint64_t>(byte) < nearest->bytes ? "" : cat(" (", nearest->bytes, " bytes)"));
}

std::string verb(const Record& record) {
  switch (record.via) {
    case Via::barrier_init: return "mbarrier set-up";
    case Via::barrier_use: return "mbarrier use";
    case Via::tensor_map: return "tensor map read";
    case Via::wgmma: return "wgmma read";
    case Via::tensor_release: return "release";
    case Via::thread: return !record.write ? "read" : record.strong ? "atomic write" : "write";
    default: return record.write ? "asynchronous write" : "asynchronous read";
  }
}

const char* cure_for_race(const Launch& launch, const Record& earlier, const Record& later) {
  const auto either = [&](Via via) { return earlier.via == via || later.via == via; };
  if (either(Via::barrier_init))
    return "put a block or cluster barrier between an mbarrier's set-up and its use";
  if (earlier.via == Via::wgmma)
    return "wait for the wgmma (wgmma.wait_group) before freeing or rewriting its operands";
  if (earlier.via == Via::tensor_core)
    return "commit the operation to an mbarrier (tcgen05.commit), and wait on that first";
  if (earlier.via == Via::tensor_transfer)
    return "finish the access (tcgen05.wait), then pass a barrier if another warp comes next";
  if (earlier.via == Via::cp_async)
    return "wait for the copy's group (cp.async.wait_group), then pass a barrier if another "
           "thread issued it";
  if (earlier.via == Via::bulk && earlier.stamp.actor / actors_per_warp == earlier.stamp.warp)
    return "the issuing thread must commit and wait (cp.async.bulk.wait_group); others need a "
           "barrier after that";
  if (earlier.via == Via::bulk || earlier.via == Via::st_async)
    return "wait on the copy's mbarrier first, with the right parity and byte count";
  if (later.write && later.via != Via::thread)
    return "start the copy only when every user has freed the buffer, and read only after waiting "
           "for it";
  if (earlier.strong && later.strong) return "use a scope that covers both threads";
  if (earlier.stamp.cluster != later.stamp.cluster)
    return "order blocks with a release and an acquire at .gpu scope, or use atomics";
  if (earlier.stamp.warp / launch.block_warps != later.stamp.warp / launch.block_warps)
    return "put a cluster barrier between them, or an mbarrier with .cluster scope";
  if (earlier.stamp.warp == later.stamp.warp)
    return "put a warp barrier (bar.warp.sync, __syncwarp) between them";
  return "put a barrier (bar.sync, __syncthreads) or an mbarrier between them";
}

const char* cure_for_missing_fence(const Record& earlier, const Record& later) {
  if (later.via == Via::tensor_map)
    return "the copy's thread must run fence.proxy.tensormap::generic.acquire after a map changes";
  if (earlier.via == Via::tensor_transfer)
    return "put tcgen05.fence::before_thread_sync and ::after_thread_sync around the barrier that "
           "lies between them";
  if (earlier.via >= Via::tensor_core)
    return "run tcgen05.fence::after_thread_sync after the wait or barrier that lies between them";
  return "run fence.proxy.async after the first, before the barrier that hands the memory on";
}

std::string describe_wait(const Warp& warp, const Wait& wait) {
  const Block& block = *warp.block;
  switch (wait.kind) {
    case Wait::Kind::lanes:
      return cat("waits for lanes ", hex(wait.value), " of its warp, which went another way");
    case Wait::Kind::barrier: {
      const NamedBarrier& barrier = block.barriers[wait.value];
      const uint32_t expected = barrier.expected != 0 ? barrier.expected : block.live_warps;
      return cat("waits at barrier ", wait.value, ": ", barrier.arrivals * warp_size, " of ",
                 expected * warp_size, " threads have arrived");
    }
    case Wait::Kind::cluster_barrier:
      return cat("waits at the cluster barrier: ",
                 counted(warp.cluster->barrier_missing, "arrival"), " still owed");
    case Wait::Kind::mbarrier: {
      const Block& owner = warp.cluster->blocks[wait.value >> rank_shift];
      const uint32_t offset = wait.value & low_bits(rank_shift);
      const std::string name = shared_name(*warp.launch, offset, wait.pc);
      const auto found = owner.mbarriers.find(offset);
      if (found == owner.mbarriers.end() || !found->second.valid)
        return cat("uses ", name, ", where no mbarrier is initialized");
      return cat("waits on the mbarrier at ", name, ": ", describe_state(found->second), "\n    ",
                 history_of(warp.launch->program, found->second));
    }
    case Wait::Kind::memory:
      return cat("spins on ",
                 describe_byte(*warp.launch, wait.owner,
                               reinterpret_cast<const uint8_t*>(wait.value), wait.pc),
                 ", which does not change");
    case Wait::Kind::warpgroup: return "waits for the rest of its warpgroup";
    case Wait::Kind::tensor_memory:
      return cat("waits for ", wait.value, " columns of tensor memory, but its block holds ",
                 32 * std::popcount(block.tensor_memory.held), " of the 512");
    case Wait::Kind::registers:
      return cat("waits to grow from ", warp.register_count, " to ", wait.value,
                 " registers a thread, but only ", block.spare_registers / warp_size,
                 " are free in all its block's warps");
    default: return "waits";
  }
}

bool uses_unset_mbarrier(const Warp& warp, const Wait& wait) {
  if (wait.kind != Wait::Kind::mbarrier) return false;
  const auto& barriers = warp.cluster->blocks[wait.value >> rank_shift].mbarriers;
  const auto found = barriers.find(wait.value & low_bits(rank_shift));
  return found == barriers.end() || !found->second.valid;
}

}  // namespace

std::vector<SourceLocation> frames(const Program& program, uint32_t pc) {
  std::vector<SourceLocation> all, own;
  for (uint32_t at = program.sources[pc].location; at != 0; at = program.locations[at].caller) {
    const auto file = program.files.find(program.locations[at].file);
    if (file == program.files.end()) continue;
    all.push_back(program.locations[at]);
    if (file->second.find("/include/") == std::string::npos &&
        file->second.find("/triton/language/") == std::string::npos)
      own.push_back(all.back());
  }
  if (own.empty() && !all.empty()) own.push_back(all.back());
  if (own.size() > max_callers + 1) own.erase(own.begin() + max_callers, own.end() - 1);
  return own;
}

std::string hex(uint64_t value) {
  char digits[16];
  return "0x" + std::string(digits, std::to_chars(digits, digits + 16, value, 16).ptr);
}

std::string counted(int64_t count, std::string_view noun) {
  return cat(count, " ", noun, count == 1 ? "" : "s");
}

Error finding(Finding kind, const std::string& headline, const std::vector<std::string>& lines) {
  static constexpr std::string_view names[] = {"race",          "deadlock",   "out-of-bounds",
                                               "uninitialized", "misaligned", "missing-fence"};
  std::string text = cat(names[static_cast<int>(kind)], ": ", headline);
  for (const std::string& line : lines) text += "\n  " + line;
  return Error(text, Error::Kind::finding);
}

bool is_about_order(const Error& error) {
  const std::string_view text = error.what();
  return text.starts_with("race") || text.starts_with("missing-fence");
}

void fail(Finding kind, const std::string& headline, const std::vector<std::string>& lines) {
  throw finding(kind, headline, lines);
}

void refuse_step(const Warp& warp, const Instruction& in, int lane, const std::string& reason) {
  throw Error(cat(reason, "\n  ", describe_step(warp, in, lane)));
}

std::string describe_site(const Launch& launch, uint32_t pc, uint32_t cluster, uint32_t warp,
                          int lane) {
  const uint32_t index = warp % launch.block_warps;
  return describe_line(
      launch.program, pc,
      cat("block ", point(launch.block_id(cluster, warp / launch.block_warps), launch.config.grid),
          role_of(launch.program, index), ", thread ",
          point(unflatten(index * warp_size + lane, launch.config.block), launch.config.block)));
}

std::string describe_site(const Launch& launch, uint32_t pc, const Stamp& stamp) {
  return describe_site(launch, pc, stamp.cluster, stamp.warp, first_lane(stamp.lanes));
}

std::string describe_step(const Warp& warp, const Instruction& in, int lane) {
  return describe_site(*warp.launch, warp.pc_of(in), warp.cluster->index, warp.id, lane);
}

std::string describe_shared(const Block& block, uint32_t offset, uint32_t pc) {
  return cat(shared_name(block.cluster->launch, offset, pc), " in ", block_name(block),
             "'s shared memory");
}

std::string describe_byte(const Launch& launch, const Block* owner, const uint8_t* byte,
                          uint32_t pc) {
  if (owner == nullptr) return launch.global.describe(reinterpret_cast<Word>(byte));
  const uint32_t offset = owner->offset_of(byte);
  if (offset < launch.tensor_start()) return describe_shared(*owner, offset, pc);
  const uint32_t cell = (offset - launch.tensor_start()) / sizeof(uint32_t);
  return cat("lane ", cell / tensor_columns, ", column ", cell % tensor_columns, " of ",
             block_name(*owner), "'s tensor memory");
}

std::string describe_state(const Mbarrier& barrier) {
  return cat("phase ", barrier.phase, ", ", barrier.pending, " of ",
             counted(barrier.expected, "arrival"), " and ", barrier.bytes, " bytes still owed");
}

void report_conflict(Finding kind, const Access& access, const Record& earlier, const Record& later,
                     const uint8_t* byte) {
  const Launch& launch = *access.warp->launch;
  const std::string place = describe_byte(launch, access.owner, byte, later.pc);
  const bool race = kind == Finding::race;
  fail(kind,
       race ? cat("nothing orders two accesses to ", place)
            : cat("no fence lies between two accesses to ", place),
       {cat(verb(earlier), " ", describe_site(launch, earlier.pc, earlier.stamp)),
        cat(verb(later), " ", describe_site(launch, later.pc, later.stamp)),
        race ? cure_for_race(launch, earlier, later) : cure_for_missing_fence(earlier, later)});
}

void report_early_visit(const Block& block, const Record& record, const uint8_t* byte) {
  const Launch& launch = block.cluster->launch;
  fail(Finding::race,
       cat(describe_byte(launch, &block, byte, record.pc), " may be used before the block starts"),
       {cat(verb(record), " ", describe_site(launch, record.pc, record.stamp)),
        "pass a cluster barrier before touching another block's shared memory"});
}

void report_late_visit(const Block& block, const Record& record, const uint8_t* byte) {
  const Launch& launch = block.cluster->launch;
  const bool own = record.stamp.warp / launch.block_warps == block.rank;
  fail(Finding::race,
       cat(describe_byte(launch, &block, byte, record.pc), " may be used after the block exits"),
       {cat(verb(record), " ", describe_site(launch, record.pc, record.stamp)),
        "exit " + describe_site(launch, block.last_exit.pc, block.last_exit.stamp),
        own ? "wait for the copy before the block exits"
            : "keep the block alive until its peers are done: end with a cluster barrier, or wait "
              "on every mbarrier that they signal"});
}

void report_deadlock(std::span<const Cluster* const> clusters, uint32_t not_started) {
  const Launch& launch = clusters[0]->launch;
  struct Waiters {
    const Warp* first;
    Wait wait;
    std::string text;
    uint32_t last;
  };
  std::vector<Waiters> groups;
  for (const Cluster* cluster : clusters)
    for (const Warp& warp : cluster->warps)
      for (const Path& path : warp.paths) {
        const std::string text = describe_wait(warp, path.wait);
        if (uses_unset_mbarrier(warp, path.wait))
          fail(Finding::uninitialized, "a thread " + text,
               {describe_site(launch, path.wait.pc, warp.stamp(path.lanes)),
                "set it up with mbarrier.init, then pass a barrier"});
        // Other blocks that wait in the same way add nothing.
        const auto same = std::find_if(groups.begin(), groups.end(), [&](const Waiters& group) {
          return group.wait.pc == path.wait.pc && (group.text == text || cluster != clusters[0]);
        });
        if (same == groups.end())
          groups.push_back({&warp, path.wait, text, warp.index});
        else if (same->first->block == warp.block)
          same->last = warp.index;
      }
  // Lanes that only wait for the rest of their warp are seldom the cause.
  const auto is_cause = [](const Waiters& group) { return group.wait.kind != Wait::Kind::lanes; };
  if (groups.size() > max_deadlock_lines && std::any_of(groups.begin(), groups.end(), is_cause))
    std::erase_if(groups, std::not_fn(is_cause));
  std::vector<std::string> lines;
  for (const Waiters& group :
       std::span(groups).first(std::min(groups.size(), max_deadlock_lines))) {
    const Warp& warp = *group.first;
    const std::string who =
        cat(block_name(*warp.block), role_of(launch.program, warp.index),
            group.last == warp.index ? cat(", warp ", warp.index)
                                     : cat(", warps ", warp.index, " to ", group.last));
    lines.push_back(describe_line(launch.program, group.wait.pc, who) + ":");
    lines.push_back("  " + group.text);
  }
  if (not_started > 0 && std::any_of(groups.begin(), groups.end(), [](const Waiters& group) {
        return group.wait.kind == Wait::Kind::memory;
      }))
    lines.push_back(cat(counted(int64_t{not_started} * launch.cluster_size, "block"),
                        " cannot start until these end: wait only for blocks that have started"));
  else
    lines.emplace_back("check that each wait has its arrivals, bytes and parity on every path");
  fail(Finding::deadlock,
       cat("no thread of ", counted(clusters.size() * launch.cluster_size, "block"), " can go on"),
       lines);
}

void report_step_limit(const Warp& warp) {
  const Launch& launch = *warp.launch;
  const auto running = std::find_if(warp.paths.begin(), warp.paths.end(),
                                    [](const Path& path) { return !path.stalled; });
  const Path& path = running == warp.paths.end() ? warp.paths[0] : *running;
  fail(Finding::deadlock,
       cat("a warp is still running at the step limit of ", launch.options.step_limit,
           " instructions"),
       {describe_site(launch, path.pc, warp.stamp(path.lanes)),
        "if the loop does end, raise the limit (--step-limit, SimulatorOptions::step_limit)"});
}

}  // namespace kiln::sim
