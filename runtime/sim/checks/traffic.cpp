#include "runtime/sim/checks/traffic.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/machine/memory.h"

namespace kiln {
namespace sim {
namespace {

constexpr uint32_t sector_bytes = 32, bank_bytes = 4, banks = 32;

using Addresses = std::array<Word, warp_size>;

/// The different pieces of `piece` bytes in which the lanes' addresses lie.
std::vector<Word> pieces(const Addresses& addresses, Lanes lanes, uint32_t piece) {
  std::vector<Word> found;
  for (const int lane : each(lanes)) found.push_back(addresses[lane] / piece);
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

/// A pass through the banks serves as many lanes as could ask for 128 bytes between them, or twice
/// as many if neighbours share their addresses.
uint32_t count_conflicts(const Addresses& addresses, Lanes lanes, uint32_t size) {
  size = std::max(size, bank_bytes);
  const auto shared_with = [&](int flip) {
    for (const int lane : each(lanes))
      if ((lanes & lane_bit(lane ^ flip)) && addresses[lane] != addresses[lane ^ flip])
        return false;
    return true;
  };
  const uint32_t slots = banks * bank_bytes / size;
  const int served = std::min<int>(slots << (shared_with(1) || shared_with(2)), warp_size);
  uint32_t conflicts = 0;
  for (int first = 0; first < warp_size; first += served) {
    std::array<uint32_t, banks> uses{};
    for (const Word piece : pieces(addresses, lanes & low_bits(served) << first, size))
      ++uses[piece % slots];
    conflicts += std::max(*std::max_element(uses.begin(), uses.end()), 1U) - 1;
  }
  return conflicts;
}

}  // namespace

void count_request(Warp& warp, const Instruction& in, Space space, int address, Lanes lanes,
                   uint32_t size) {
  if (warp.cluster->traffic.empty()) return;
  Addresses addresses{};
  Lanes global = 0, shared = 0;
  for (const int lane : each(lanes)) {
    Range range{space, warp.address(in, address, lane)};
    resolve_space(range);
    addresses[lane] = range.address;
    if (range.space == Space::global) global |= lane_bit(lane);
    if (range.space == Space::shared || range.space == Space::cluster) shared |= lane_bit(lane);
  }
  warp.cluster->traffic[warp.pc_of(in)] +=
      {.global_requests = global != 0,
       .sectors = pieces(addresses, global, sector_bytes).size(),
       .global_bytes = uint64_t{size} * std::popcount(global),
       .shared_requests = shared != 0,
       .bank_conflicts = count_conflicts(addresses, shared, size),
       .shared_bytes = uint64_t{size} * std::popcount(shared)};
}

void count_bulk_copy(Warp& warp, const Instruction& in, uint64_t global_bytes,
                     uint64_t shared_bytes) {
  if (warp.cluster->traffic.empty()) return;
  warp.cluster->traffic[warp.pc_of(in)] +=
      {.global_bytes = global_bytes, .shared_bytes = shared_bytes};
}

void add_traffic(const Cluster& cluster) {
  if (cluster.traffic.empty()) return;
  const std::lock_guard lock(cluster.launch.mutex);
  for (size_t pc = 0; pc < cluster.traffic.size(); ++pc)
    cluster.launch.traffic[pc] += cluster.traffic[pc];
}

std::vector<LineTraffic> traffic_by_line(const Launch& launch) {
  const Program& program = launch.program;
  std::map<std::pair<std::string, uint32_t>, Traffic> sums;
  for (size_t pc = 0; pc < launch.traffic.size(); ++pc) {
    const Traffic& traffic = launch.traffic[pc];
    if (traffic.global_bytes + traffic.shared_bytes == 0) continue;
    const std::vector<SourceLocation> lines = frames(program, pc);
    if (lines.empty())
      sums[{"", program.sources[pc].ptx_line}] += traffic;
    else
      sums[{program.files.at(lines[0].file), lines[0].line}] += traffic;
  }
  std::vector<LineTraffic> lines;
  for (const auto& [place, traffic] : sums) lines.push_back({place.first, place.second, traffic});
  return lines;
}

}  // namespace sim

Traffic& Traffic::operator+=(const Traffic& other) {
  global_requests += other.global_requests;
  sectors += other.sectors;
  global_bytes += other.global_bytes;
  shared_requests += other.shared_requests;
  bank_conflicts += other.bank_conflicts;
  shared_bytes += other.shared_bytes;
  return *this;
}

std::string to_string(std::span<const LineTraffic> lines) {
  constexpr const char* row = "{:<28} {:>13} {:>9} {:>16} {:>13} {:>9} {:>15}\n";
  std::string text = fmt::format(row, "line", "global bytes", "requests", "sectors/request",
                                 "shared bytes", "requests", "bank conflicts");
  for (const auto& [file, line, traffic] : lines) {
    const double ratio = static_cast<double>(traffic.sectors) / traffic.global_requests;
    text += fmt::format(
        row, fmt::format("{}:{}", file.empty() ? "PTX" : file.substr(file.rfind('/') + 1), line),
        traffic.global_bytes, traffic.global_requests,
        traffic.global_requests == 0 ? "-" : fmt::format("{:.2f}", ratio), traffic.shared_bytes,
        traffic.shared_requests, traffic.bank_conflicts);
  }
  return text;
}

}  // namespace kiln
