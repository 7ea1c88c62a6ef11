#include "runtime/sim/checks/shadow.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/machine/machine.h"

namespace kiln::sim {
namespace {

constexpr uint64_t page_cells = 256;
constexpr uint64_t page_bytes = page_cells * Shadow::cell_bytes;
// A cell keeps this many unordered accesses. Past that, it forgets reads and atomics in turn.
constexpr uint16_t max_global_records = 32;
constexpr uint16_t max_shared_records = 256;

enum class Verdict : uint8_t { safe, unfenced, unordered };

bool is_async_proxy(Via via) { return via >= Via::bulk; }
bool is_plain_write(const Record& record) { return record.write && !record.strong; }

bool both_strong(const Access& access, const Record& earlier) {
  const Record& now = access.record;
  if (!earlier.strong || !now.strong) return false;
  const Scope scope = std::min(earlier.scope, now.scope);
  if (scope == Scope::device) return true;
  if (earlier.stamp.cluster != now.stamp.cluster) return false;
  const uint32_t warps = access.warp->launch->block_warps;
  return scope == Scope::cluster || earlier.stamp.warp / warps == now.stamp.warp / warps;
}

/// The layer of the fence that has to lie between two accesses; `ordered` if none has to.
Layer fence_between(const Access& access, const Record& earlier) {
  const Via via = access.record.via;
  if (via == Via::tensor_map) return Layer::map_proxy;
  if (!is_async_proxy(via)) return Layer::ordered;
  const bool strict = access.warp->launch->options.strict;
  if (earlier.via > Via::st_async) {
    const bool own = earlier.via == Via::tensor_transfer && earlier.stamp.warp == access.warp->id;
    return strict && earlier.via >= Via::tensor_core && via >= Via::tensor_core &&
                   via != Via::tensor_release && !own
               ? Layer::tensor_fence
               : Layer::ordered;
  }
  // Working libraries leave the fence out after reads, and between cp.async and wgmma.
  if (!strict && !(earlier.write && (earlier.via == Via::thread || via == Via::tensor_core)))
    return Layer::ordered;
  return access.owner != nullptr ? Layer::shared_proxy : Layer::global_proxy;
}

/// Whether lanes `theirs` of an earlier access are safely behind, for `viewers` taken together.
Verdict judge_lanes(const Access& access, const Warp& warp, Lanes viewers, const Record& earlier,
                    Lanes theirs) {
  Stamp stamp = earlier.stamp;
  stamp.lanes = theirs;
  Lanes missing = theirs & ~warp.knows(viewers, Layer::ordered, stamp);
  const bool reads = !access.record.write || access.modifies;
  if (missing != 0 && !(reads && earlier.write && earlier.via <= Via::cp_async))
    missing &= ~warp.knows(viewers, Layer::freed, stamp);
  if (missing != 0 && earlier.via == Via::barrier_init)
    missing &= ~warp.knows(viewers, Layer::barrier_inits, stamp);
  if (missing != 0 && earlier.via >= Via::tensor_core)  // These need only an order of execution.
    missing &= ~warp.knows(viewers, Layer::reached, stamp);
  if (missing != 0) return Verdict::unordered;
  const Layer fence = fence_between(access, earlier);
  if (fence == Layer::ordered) return Verdict::safe;
  // The earlier thread has to have fenced too, which tcgen05.commit does by itself.
  if (fence == Layer::tensor_fence && earlier.via == Via::tensor_transfer) ++stamp.actor;
  return theirs & ~warp.knows(viewers, fence, stamp) ? Verdict::unfenced : Verdict::safe;
}

struct Conflict {
  Verdict verdict = Verdict::safe;
  int byte = 0;
  Lanes earlier_lanes = 0, lanes = 0;
  const Warp* warp = nullptr;
};

bool same_threads(const Record& a, const Record& b) {
  return a.stamp.actor == b.stamp.actor && a.stamp.cluster == b.stamp.cluster &&
         a.lane_shift == b.lane_shift && a.first_byte == b.first_byte &&
         a.stamp.lanes == b.stamp.lanes;
}

Conflict judge_bytes(const Access& access, const Record& now, const Record& earlier) {
  Conflict worst;
  Lanes last_theirs = 0, last_mine = 0;
  for (const int byte : each(now.bytes & earlier.bytes)) {
    const Lanes theirs = earlier.lanes_at(byte), mine = now.lanes_at(byte);
    if (theirs == last_theirs && mine == last_mine) continue;
    last_theirs = theirs;
    last_mine = mine;
    const auto consider = [&](const Warp& warp, Lanes viewers) {
      const Verdict verdict = judge_lanes(access, warp, viewers, earlier, theirs);
      if (verdict <= worst.verdict) return;
      worst = {verdict, byte, theirs, viewers, &warp};
      for (const int lane : each(theirs))
        if (judge_lanes(access, warp, viewers, earlier, lane_bit(lane)) == verdict) {
          worst.earlier_lanes = lane_bit(lane);
          break;
        }
    };
    for (const Warp* warp : access.collective) consider(*warp, all_lanes);
    if (access.collective.empty())
      for (const int lane : each(mine)) consider(*access.warp, lane_bit(lane));
  }
  return worst;
}

/// Whether the whole warp is ordered after a stamp.
bool is_covered(Access& access, const Stamp& stamp) {
  Stamp& known = access.known;
  if (known.time != stamp.time || known.actor != stamp.actor || known.cluster != stamp.cluster) {
    known = stamp;
    known.lanes =
        access.warp->clocks.common().lanes(Layer::ordered, stamp, access.record.stamp.cluster);
  }
  return (stamp.lanes & ~known.lanes) == 0;
}

/// The usual cases, which hold for every byte.
bool is_clearly_safe(Access& access, const Record& now, const Record& earlier) {
  const Stamp& stamp = earlier.stamp;
  // One thread's MMAs and copies to tensor memory run in order.
  if (now.via == Via::tensor_core && same_threads(now, earlier)) return true;
  if (now.via < Via::tensor_map) {
    if (is_covered(access, stamp)) return true;
    return earlier.via == Via::thread && same_threads(now, earlier) &&
           (now.lane_shift != Record::same_for_all || std::has_single_bit(stamp.lanes));
  }
  Record& cleared = access.cleared[(stamp.actor + stamp.actor / 4) % access.cleared.size()];
  if (std::memcmp(&cleared.stamp, &stamp, sizeof stamp) == 0 && cleared.pc == earlier.pc)
    return true;
  const auto safe_for = [&](const Warp* warp, Lanes viewers = all_lanes) {
    return judge_lanes(access, *warp, viewers, earlier, stamp.lanes) == Verdict::safe;
  };
  if (access.collective.empty()
          ? !safe_for(access.warp, now.stamp.lanes)
          : !std::all_of(access.collective.begin(), access.collective.end(), safe_for))
    return false;
  cleared = earlier;
  return true;
}

/// A strong write, though nothing else of its thread, precedes all that follows a strong read of
/// it. So the block that takes the last ticket may reset the counter.
bool follows_observer(const Access& access, const Record& now, std::span<const Record> records,
                      uint16_t bytes) {
  return std::any_of(records.begin(), records.end(), [&](Record other) {
    if (!other.observes || (bytes & ~other.bytes) != 0) return false;
    if (other.write) other.stamp.lanes = std::bit_floor(other.stamp.lanes);  // It ran last.
    return judge_bytes(access, now, other).verdict == Verdict::safe;
  });
}

bool same_class(const Record& a, const Record& b) {
  return a.via == b.via && a.write == b.write && a.strong == b.strong && a.scope == b.scope;
}

bool writes_same_bytes(uint16_t bytes, const uint8_t* data, const uint8_t* source) {
  for (const int byte : each(bytes))
    if (data[byte] != source[byte]) return false;
  return true;
}

}  // namespace

struct Shadow::Cell {
  Record* records = nullptr;
  uint16_t size = 0, capacity = 0;
  uint16_t writes = 0;  ///< These come first.

  void erase(uint16_t index) {
    if (index < writes) {
      records[index] = records[--writes];
      index = writes;
    }
    records[index] = records[--size];
  }
};

struct Shadow::Page {
  static constexpr size_t chunk_records = page_cells;

  std::array<Cell, page_cells> cells;
  std::mutex mutex;
  std::vector<std::vector<Record>> chunks;
  size_t used = chunk_records;
  uint32_t evictions = 0;

  void grow(Cell& cell) {
    cell.capacity = std::max(cell.capacity * 2, 1);
    if (used + cell.capacity > chunk_records) {
      chunks.emplace_back(chunk_records);
      used = 0;
    }
    Record* records = chunks.back().data() + used;
    used += cell.capacity;
    std::copy_n(cell.records, cell.size, records);
    cell.records = records;
  }
};

Shadow::Shadow(uint8_t* base, uint64_t bytes, uint16_t* defined, bool is_global)
    : base_(base), defined_(defined), is_global_(is_global), pages_(bytes / page_bytes + 1) {}

Shadow::~Shadow() {
  for (const std::atomic<Page*>& page : pages_) delete page.load();
}

void Shadow::clear() {
  for (const std::atomic<Page*>& slot : pages_)
    if (Page* page = slot.load())
      for (Cell& cell : page->cells) cell.size = cell.writes = 0;
}

Shadow::Page& Shadow::page_at(uint64_t index) {
  Page* page = pages_[index].load(std::memory_order_acquire);
  if (page != nullptr) return *page;
  auto fresh = std::make_unique<Page>();
  return pages_[index].compare_exchange_strong(page, fresh.get()) ? *fresh.release() : *page;
}

bool Shadow::access(Access& access, uint8_t* data, uint64_t size) {
  const uint64_t start = data - base_, end = start + size;
  const int lane_shift = std::countr_zero(access.lane_bytes);
  const int start_lane = first_lane(access.record.stamp.lanes);
  uint16_t undefined = 0;
  for (uint64_t at = start; at < end;) {
    Page& page = page_at(at / page_bytes);
    std::unique_lock lock(page.mutex, std::defer_lock);
    if (is_global_) lock.lock();
    const uint64_t from = at, stop = std::min(end, round_up(at + 1, page_bytes));
    while (at < stop) {
      const uint64_t index = at / cell_bytes, first = at % cell_bytes;
      const uint64_t count = std::min(cell_bytes - first, stop - at);
      Record record = access.record;
      record.bytes = low_bits(count) << first;
      if (access.lane_bytes != 0) {
        const int lanes = ((count - 1) >> lane_shift) + 1;
        record.stamp.lanes = low_bits(lanes) << (start_lane + ((at - start) >> lane_shift));
        if (lanes > 1) {
          record.first_byte = first;
          record.lane_shift = lane_shift;
        }
      }
      Cell& cell = page.cells[index % page_cells];
      const bool supersedes =
          count == cell_bytes && is_plain_write(record) &&
          std::all_of(cell.records, cell.records + cell.size, [&](const Record& earlier) {
            return is_clearly_safe(access, record, earlier);
          });
      if (cell.size == 0 || supersedes) {
        if (cell.capacity == 0) page.grow(cell);
        cell.records[0] = record;
        cell.size = 1;
        cell.writes = record.write;
      } else {
        access_cell(access, page, cell, record, base_ + index * cell_bytes,
                    access.source == nullptr ? nullptr : access.source + (at - start) - first);
      }
      if (defined_ != nullptr) {
        undefined |= record.bytes & ~defined_[index];
        if (record.write) defined_[index] |= record.bytes;
      }
      at += count;
    }
    // Under the lock, so that a later write can tell whether it stores the same.
    if (access.source != nullptr)
      std::memmove(base_ + from, access.source + (from - start), stop - from);
  }
  return undefined == 0;
}

void Shadow::access_cell(Access& access, Page& page, Cell& cell, Record record, const uint8_t* data,
                         const uint8_t* source) {
  // Only cooperative groups use the reserved bytes, and they lean on lanes keeping in step.
  if (!is_global_ && data < base_ + shared_start) return;
  uint16_t replicated = 0;
  const auto is_stand_in = [&](const Record& earlier, uint16_t bytes) {
    // A read may be ordered after any one of several writes of one value.
    for (const Record& other : std::span(cell.records, cell.writes))
      if (&other != &earlier && (other.replica || earlier.replica) && (bytes & ~other.bytes) == 0 &&
          judge_bytes(access, record, other).verdict == Verdict::safe)
        return true;
    return false;
  };
  for (Record& earlier : std::span(cell.records, record.write ? cell.size : cell.writes)) {
    const uint16_t overlap = earlier.bytes & record.bytes & ~replicated;
    if (overlap == 0) continue;
    if (both_strong(access, earlier)) {
      earlier.observed |= earlier.write && record.observes;
      continue;
    }
    if (is_clearly_safe(access, record, earlier)) continue;
    const Conflict conflict = judge_bytes(access, record, earlier);
    if (conflict.verdict == Verdict::safe) continue;
    if (earlier.observed && follows_observer(access, record, {cell.records, cell.size}, overlap))
      continue;
    if (is_plain_write(earlier) && !record.write && is_stand_in(earlier, overlap)) continue;
    if (is_plain_write(earlier) && same_class(earlier, record) && source != nullptr &&
        (record.via <= Via::cp_async || is_global_) && writes_same_bytes(overlap, data, source)) {
      replicated |= overlap;
      continue;
    }
    Record first = earlier;
    first.stamp.lanes = conflict.earlier_lanes;
    record.stamp.lanes = conflict.lanes;
    record.stamp.warp = conflict.warp->id;
    report_conflict(conflict.verdict == Verdict::unordered ? Finding::race : Finding::missing_fence,
                    access, first, record, data + conflict.byte);
  }

  record.replica = replicated != 0;
  if (is_plain_write(record))
    for (int i = cell.size - 1; i >= 0; --i) {
      cell.records[i].bytes &= ~record.bytes | replicated;
      if (cell.records[i].bytes == 0) cell.erase(i);
    }
  remember(access, page, cell, record);
}

void Shadow::remember(Access& access, Page& page, Cell& cell, const Record& record) {
  const auto peers = [&] {
    return record.write ? std::span(cell.records, cell.writes)
                        : std::span(cell.records + cell.writes, cell.records + cell.size);
  };
  const auto can_replace = [&](const Record& old) {
    return (old.bytes & ~record.bytes) == 0 && same_class(old, record);
  };
  for (Record& old : peers()) {
    if (old.stamp.actor != record.stamp.actor || !can_replace(old)) continue;
    if (same_threads(old, record)) {
      old = record;
      return;
    }
    if (old.stamp.time == record.stamp.time && old.stamp.cluster == record.stamp.cluster &&
        old.pc == record.pc && old.bytes == record.bytes && !record.replica &&
        old.lane_shift == Record::same_for_all && record.lane_shift == Record::same_for_all) {
      old.stamp.lanes |= record.stamp.lanes;
      return;
    }
  }
  if (cell.size == cell.capacity) {
    for (Record& old : peers())
      if (can_replace(old) && is_covered(access, old.stamp)) {
        old = record;
        return;
      }
    if (cell.size < (is_global_ ? max_global_records : max_shared_records)) {
      page.grow(cell);
    } else {
      uint16_t victim = page.evictions++ % cell.size;
      for (int tries = 0; tries < cell.size && is_plain_write(cell.records[victim]) &&
                          !cell.records[victim].replica;
           ++tries)
        victim = (victim + 1) % cell.size;
      cell.erase(victim);
    }
  }
  cell.records[cell.size] = record;
  if (record.write) std::swap(cell.records[cell.size], cell.records[cell.writes++]);
  ++cell.size;
}

}  // namespace kiln::sim
