#include "runtime/sim/machine/memory.h"

#include <algorithm>
#include <cstring>

#include "runtime/sim/checks/report.h"

namespace kiln::sim {
namespace {

Place within(const uint8_t* base, uint64_t size, const Range& range) {
  if (range.address + range.bytes > size) return {};
  return {const_cast<uint8_t*>(base) + range.address};
}

std::string describe_range(Warp& warp, const Instruction& in, const Range& range) {
  const Launch& launch = *warp.launch;
  const auto of = [&](const char* what, uint64_t size) {
    return cat("byte ", sign_extend(range.address, 32), " of ", what, " (", size, " bytes)");
  };
  switch (range.space) {
    case Space::global: {
      // Name the first byte that is wrong, if the range starts well.
      const auto fits = [&](uint64_t bytes) {
        const Arena* arena = launch.global.find(range.address, bytes);
        return arena != nullptr && (!range.write || arena->can_write(range.address, bytes));
      };
      uint64_t good = 0;
      while (good < range.bytes && fits(good + 1)) ++good;
      return launch.global.describe(range.address + (good < range.bytes ? good : 0));
    }
    case Space::local: return of("local memory", warp.local_bytes);
    case Space::param: return of("the parameters", launch.parameters.size());
    case Space::constant:
      return of("constant memory", launch.program.data->constant_storage.size());
    default: {
      const uint32_t rank = range.address >> rank_shift;
      if (rank >= launch.cluster_size || (range.space == Space::shared && rank != warp.block->rank))
        return cat("shared address ", hex(range.address), ", which is not in this ",
                   range.space == Space::shared ? "block" : "cluster");
      return describe_shared(warp.cluster->blocks[rank], range.address & low_bits(rank_shift),
                             warp.pc_of(in));
    }
  }
}

[[noreturn]] void report_range(Warp& warp, const Instruction& in, int lane, Range range) {
  resolve_space(range);
  const std::string what = cat("a ", range.bytes, "-byte ", range.write ? "write" : "read");
  const std::string site = describe_step(warp, in, lane);
  if (range.address % range.alignment != 0)
    fail(Finding::misaligned, cat(what, " at ", describe_range(warp, in, range)),
         {site, cat("the address must be a multiple of ", range.alignment, ", but is ",
                    range.address % range.alignment, " past one")});
  Range as_read = range;
  as_read.write = false;
  fail(Finding::out_of_bounds, cat(what, " reaches ", describe_range(warp, in, range)),
       {site, try_locate(warp, lane, as_read).data != nullptr
                  ? "the kernel may read that memory, but not write it"
                  : "check the index, and mask the lanes that lie past an edge"});
}

/// Before a call's first launch, another may still be writing any argument.
void check_follows_last_launch(const Access& access, const Place& place) {
  Warp& warp = *access.warp;
  const Lanes lanes = access.record.stamp.lanes & ~warp.follow_last_launch;
  if (lanes == 0 || !warp.checks ||
      warp.launch->global.is_settled(reinterpret_cast<Word>(place.data)))
    return;
  const Stamp end_of_last{warp.cluster->index, 1, all_lanes, warp.cluster->last_launch};
  if (warp.knows(lanes, Layer::ordered, end_of_last) == 0)
    fail(Finding::race,
         cat(warp.launch->global.describe(reinterpret_cast<Word>(place.data)),
             " is used while the launch before this one may still run"),
         {describe_site(*warp.launch, access.record.pc, warp.stamp(lanes)),
          "a dependent launch must wait for that one (griddepcontrol.wait) first"});
  warp.follow_last_launch |= lanes;
}

/// Where a place is in a lane's local memory, if it is there and poison has to be followed.
std::optional<uint32_t> local_offset(Warp& warp, int lane, const Place& place) {
  if (!warp.poison.active()) return std::nullopt;
  const Word offset = reinterpret_cast<Word>(place.data) - reinterpret_cast<Word>(warp.local(lane));
  return offset < warp.local_bytes ? std::optional<uint32_t>(offset) : std::nullopt;
}

/// How many lanes from `lane` on have addresses `step` apart.
int run_length(const Word* addresses, Lanes lanes, int lane, Word step) {
  int count = 1;
  while (lane + count < warp_size && (lanes & lane_bit(lane + count)) &&
         addresses[lane + count] == addresses[lane] + step * count)
    ++count;
  return count;
}

/// Calls `visit(place, lane, count, spread)` for each run of lanes whose addresses are neighbours
/// (`spread`) or the same, since a run is checked as one access.
template <class Visit>
void for_each_run(Warp& warp, const Instruction& in, int address, Lanes lanes, uint32_t size,
                  bool write, Visit visit) {
  require_defined(warp, in, in.operands[address].row, lanes, "is used as an address");
  const Word* addresses = warp.row(in, address);
  while (lanes != 0) {
    const int lane = first_lane(lanes);
    Range range{in.space, warp.address(in, address, lane), size, size, write};
    resolve_space(range);
    int count = 1;
    bool spread = false;
    if (range.space != Space::local) {
      count = run_length(addresses, lanes, lane, size);
      spread = count > 1;
      if (!spread && !write) count = run_length(addresses, lanes, lane, 0);
    }
    Range whole = range;
    whole.bytes *= spread ? count : 1;
    Place place = try_locate(warp, lane, whole);
    if (place.data == nullptr) {
      place = locate(warp, in, lane, range);
      count = 1;
      spread = false;
    }
    visit(place, lane, count, spread);
    lanes &= ~(low_bits(count) << lane);
  }
}

}  // namespace

void resolve_space(Range& range) {
  if (range.space == Space::generic) {
    range.space = Space::global;
    for (const Space space : {Space::cluster, Space::local, Space::constant, Space::param})
      if ((range.address ^ window_of(space)) >> 32 == 0) range.space = space;
  }
  if (range.space != Space::global) range.address &= low_bits(32);
}

Place try_locate(Warp& warp, int lane, Range range) {
  resolve_space(range);
  if ((range.address & (range.alignment - 1)) != 0) return {};
  const Launch& launch = *warp.launch;
  switch (range.space) {
    case Space::global: {
      const Arena* arena = launch.global.find(range.address, range.bytes);
      if (arena == nullptr || (range.write && !arena->can_write(range.address, range.bytes)))
        return {};
      return {reinterpret_cast<uint8_t*>(range.address), arena->shadow.get(), nullptr, true};
    }
    case Space::local: return within(warp.local(lane), warp.local_bytes, range);
    case Space::param:
      return range.write ? Place{}
                         : within(launch.parameters.data(), launch.parameters.size(), range);
    case Space::constant: {
      const std::vector<uint8_t>& storage = launch.program.data->constant_storage;
      return range.write ? Place{} : within(storage.data(), storage.size(), range);
    }
    default: {
      const uint32_t rank = range.address >> rank_shift;
      const uint32_t offset = range.address & low_bits(rank_shift);
      if (range.space == Space::shared ? rank != warp.block->rank : rank >= launch.cluster_size)
        return {};
      Block& block = warp.cluster->blocks[rank];
      if (!block.holds(offset, range.bytes)) return {};
      return {block.memory + offset, block.shadow.get(), &block};
    }
  }
}

Place locate(Warp& warp, const Instruction& in, int lane, const Range& range) {
  const Place place = try_locate(warp, lane, range);
  if (place.data == nullptr) report_range(warp, in, lane, range);
  return place;
}

Place locate_shared(Warp& warp, const Instruction& in, int lane, const Range& range) {
  const Place place = locate(warp, in, lane, range);
  if (place.owner == nullptr)
    fail(Finding::out_of_bounds, "an address that must be in shared memory is not",
         {describe_step(warp, in, lane)});
  return place;
}

Access access_by(Warp& warp, const Instruction& in, Lanes lanes, bool write) {
  const bool strong = in.order != Order::weak;
  return {.record = Record{.stamp = warp.stamp(lanes),
                           .pc = warp.pc_of(in),
                           .write = write,
                           .strong = strong || (in.seeds_swap && !warp.launch->options.strict),
                           .observes = strong && in.op == Op::transfer && in.outputs > 0 &&
                                       !in.result_unused,
                           .scope = in.scope},
          .warp = &warp};
}

bool touch(Access& access, const Place& place, uint64_t bytes) {
  if (place.is_global && access.warp->launch->config.dependent)
    check_follows_last_launch(access, place);
  if (place.shadow == nullptr) return true;
  access.owner = place.owner;
  const Via via = access.record.via;
  if (place.owner != nullptr &&
      (place.owner != access.warp->block || via == Via::bulk || via == Via::tensor_core))
    place.owner->admit(access, place.data);
  return place.shadow->access(access, place.data, bytes);
}

void store(Access& access, const Place& place, const uint8_t* source, uint64_t bytes) {
  if (place.shadow == nullptr) {
    std::memmove(place.data, source, bytes);
    return;
  }
  access.source = source;
  touch(access, place, bytes);
  access.source = nullptr;
}

Origin origin_of(const Access& access, const Place& place, uint64_t bytes) {
  const uint8_t* byte = place.data;
  while (byte + 1 < place.data + bytes && place.shadow->is_defined(byte)) ++byte;
  if (place.owner != nullptr) {
    const auto& origins = place.owner->poison_origins;
    const auto found = origins.find(place.owner->offset_of(byte) / Shadow::cell_bytes);
    if (found != origins.end()) return found->second;
  }
  const int lane = first_lane(access.record.stamp.lanes) +
                   (access.lane_bytes == 0 ? 0 : (byte - place.data) / access.lane_bytes);
  return {byte, place.owner, access.record.pc, access.warp->id, static_cast<uint16_t>(lane)};
}

void store_poison(const Place& place, uint64_t byte, const Origin& origin) {
  place.shadow->undefine(place.data + byte);
  place.owner->poison_origins[place.owner->offset_of(place.data + byte) / Shadow::cell_bytes] =
      origin;
}

void load_lanes(Warp& warp, const Instruction& in, int address, Lanes lanes, LaneData& data) {
  const uint32_t size = data.size;
  Access access = access_by(warp, in, lanes, false);
  for_each_run(warp, in, address, lanes, size, false,
               [&](const Place& place, int lane, int count, bool spread) {
                 const uint32_t bytes = spread ? size * count : size;
                 std::memcpy(data.of(lane), place.data, bytes);
                 if (!spread)
                   for (int copied = 1; copied < count; copied *= 2)
                     std::memcpy(data.of(lane + copied), data.of(lane),
                                 size_t{size} * std::min(copied, count - copied));
                 access.record.stamp.lanes = low_bits(count) << lane;
                 access.lane_bytes = spread ? size : 0;
                 if (const auto offset = local_offset(warp, lane, place)) {
                   data.poison[lane] = warp.poison.in_local(lane, *offset, size, data.origin);
                   if (data.poison[lane] != 0) data.poisoned |= lane_bit(lane);
                 }
                 if (touch(access, place, bytes)) return;
                 data.origin = origin_of(access, place, bytes);
                 data.poisoned |= access.record.stamp.lanes;
                 for (int i = 0; i < count; ++i) {
                   const uint8_t* own = place.data + size_t{access.lane_bytes} * i;
                   data.poison[lane + i] = 0;
                   for (uint32_t byte = 0; byte < size; ++byte)
                     data.poison[lane + i] |= uint32_t{!place.shadow->is_defined(own + byte)}
                                              << byte;
                 }
               });
}

void store_lanes(Warp& warp, const Instruction& in, int address, Lanes lanes, LaneData& data) {
  const uint32_t size = data.size;
  Access access = access_by(warp, in, lanes, true);
  for_each_run(warp, in, address, lanes, size, true,
               [&](const Place& place, int lane, int count, bool spread) {
                 access.record.stamp.lanes = low_bits(count) << lane;
                 access.lane_bytes = spread ? size : 0;
                 store(access, place, data.of(lane), uint64_t{size} * count);
                 if (const auto offset = local_offset(warp, lane, place))
                   warp.poison.set_local(lane, *offset, size,
                                         data.poisoned & lane_bit(lane) ? data.poison[lane] : 0,
                                         data.origin);
                 for (const int poisoned : each(data.poisoned & access.record.stamp.lanes)) {
                   if (place.is_global)
                     report_poison(warp, in, poisoned, data.origin, "is stored to global memory");
                   if (place.owner == nullptr) continue;
                   for (const int byte : each(data.poison[poisoned]))
                     store_poison(place, (poisoned - lane) * size + byte, data.origin);
                 }
               });
}

Flags& StrongAccess::flags(const Place& place) {
  return place.is_global ? warp_.launch->stripe(place.data).flags : warp_.cluster->flags;
}

std::unique_lock<std::mutex> StrongAccess::lock(const Place& place) {
  return place.is_global ? std::unique_lock(warp_.launch->stripe(place.data).mutex)
                         : std::unique_lock<std::mutex>();
}

void StrongAccess::read(const Place& place, int lane, const uint8_t* value, uint32_t bytes) {
  constexpr Word mixer = 0x9E3779B97F4A7C15;
  fingerprint_ = (fingerprint_ + reinterpret_cast<Word>(place.data) + lane) * mixer;
  for (const uint8_t byte : std::span(value, bytes)) fingerprint_ = (fingerprint_ + byte) * mixer;
  if (place.is_global || place.owner != nullptr)
    wait_ = {Wait::Kind::memory, warp_.pc_of(in_), reinterpret_cast<Word>(place.data), place.owner};

  const Flags& all = flags(place);
  const auto found = all.find(place.data);
  if (found == all.end()) return;
  const auto learner = [&](Scope needed) -> Clock& {
    LaneClocks& clocks =
        acquires(in_.order) ? warp_.clocks : warp_.unfenced[static_cast<int>(needed)];
    return clocks.of(lane_bit(lane), warp_.live);
  };
  const uint32_t cluster = warp_.cluster->index;
  for (const Flag::Narrow& narrow : found->second.narrow) {
    const Scope needed = narrow.rank == warp_.block->rank ? Scope::block : Scope::cluster;
    if (narrow.cluster == cluster && std::min(narrow.scope, in_.scope) >= needed)
      learner(needed).join(narrow.clock);
  }
  const Clock& wide = found->second.wide;
  if (wide.empty()) return;
  learner(Scope::block).join_imported(wide, cluster, true);
  if (in_.scope == Scope::device) learner(Scope::device).join_imported(wide, cluster, false);
}

void StrongAccess::prepare_release(Lanes lanes) {
  if (std::exchange(released_by_, lanes) == lanes) return;
  const int widest = static_cast<int>(in_.scope);
  for (Clock& clock : released_) clock.clear();
  exported_.clear();
  if (releases(in_.order)) warp_.release(lanes, released_[widest]);
  for (int scope = 0; scope < 3; ++scope)
    warp_.fenced[scope].collect(lanes, released_[std::min(scope, widest)]);
}

void StrongAccess::write(const Place& place, Lanes lanes, bool continues) {
  if (place.shadow == nullptr) return;
  Flags& all = flags(place);
  if (!continues) all.erase(place.data);
  prepare_release(lanes);
  const uint32_t cluster = warp_.cluster->index, rank = warp_.block->rank;
  for (const Scope scope : {Scope::block, Scope::cluster, Scope::device}) {
    const Clock& clock = released_[static_cast<int>(scope)];
    if (clock.empty()) continue;
    Flag& flag = all[place.data];
    if (scope == Scope::device && place.is_global) {
      if (exported_.empty()) exported_.join_exported(clock, cluster);
      flag.wide.join(exported_);
      continue;
    }
    auto narrow = std::find_if(flag.narrow.begin(), flag.narrow.end(), [&](const Flag::Narrow& n) {
      return n.cluster == cluster && n.rank == rank && n.scope == scope;
    });
    if (narrow == flag.narrow.end()) narrow = flag.narrow.insert(narrow, {cluster, rank, scope});
    narrow->clock.join(clock);
  }
}

Step StrongAccess::finish() {
  if (wait_.kind == Wait::Kind::none || !warp_.repeats_poll(fingerprint_)) return Step::next;
  warp_.wait = wait_;
  return Step::polled;
}

}  // namespace kiln::sim
