#include "runtime/timeline.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/array.h"
#include "runtime/internal/rehearsal.h"
#include "runtime/internal/text.h"
#include "runtime/internal/timer_records.h"
#include "runtime/internal/variant_table.h"

namespace kiln {
namespace {

using detail::TimerRecord;
using Records = std::span<const TimerRecord>;

struct Site {
  std::string entry, role;
  int first_warp, warps, copies;  // Outside roles, `warps` is 0.
  std::string cause, where;
};
using Sites = std::map<uint32_t, Site>;

Sites sites_in(const std::string& ptx) {
  Sites sites;
  for (const std::string& line : detail::split(ptx, '\n')) {
    const size_t at = line.find(detail::timer_site_comment);
    if (at == std::string::npos) continue;
    const std::vector<std::string> f = detail::split(std::string_view(line).substr(at), '|');
    if (f.size() != 9) continue;
    sites[std::stoi(f[1])] = {f[2], f[3], std::stoi(f[4]), std::stoi(f[5]), std::stoi(f[6]),
                              f[7], f[8]};
  }
  return sites;
}

/// Adds the warp's track, if it leads the block or a copy of a role.
void add_track(Timeline& timeline, const Sites& sites, int warp, Records records, uint32_t start) {
  records = {records.begin(), std::ranges::find(records, 0U, &TimerRecord::site)};
  const auto in_role =
      std::ranges::find_if(records, [&](auto& r) { return sites.at(r.site).warps > 0; });
  if (records.empty() || (in_role == records.end() && warp > 0)) return;
  const Site& own = sites.at((in_role == records.end() ? records[0] : *in_role).site);
  const int place = warp - own.first_warp;
  if (own.warps > 0 && place % own.warps != 0) return;

  const auto since_start = [=](uint32_t clock) { return static_cast<int32_t>(clock - start); };
  Timeline::Track track{own.entry, own.role, since_start(records[0].began),
                        since_start(records.back().ended)};
  if (own.copies > 1) track.role += detail::concat(" ", place / own.warps);
  track.complete = records.size() > 1 && sites.at(records.back().site).cause == detail::timer_edge;
  for (const TimerRecord& record : records) {
    const Site& site = sites.at(record.site);
    if (site.cause == detail::timer_edge) continue;
    track.waits.push_back({since_start(record.began), since_start(record.ended), site.cause,
                           record.stage, site.where});
  }
  timeline.tracks.push_back(std::move(track));
}

}  // namespace

Timeline timeline(const Kernel& kernel, Device& device, const Call& call) {
  const detail::VariantTable& table = kernel.table();
  if (table.source() == nullptr)
    detail::refuse(kernel.name(), " comes from a bundle, which has no timers");
  detail::Place place = detail::Place::for_launch(device.partition(nullptr));
  place.timed = true;
  const std::array variants{table.make_variant(place, {table.interface(), call}).variant};
  const Kernel timed(kernel.name(), table.interface().parameters, variants);
  const Sites sites = sites_in(variants[0]->ptx);
  std::set<std::string> entries;
  for (const auto& [number, site] : sites) entries.insert(site.entry);

  const auto bytes = static_cast<int64_t>(timed.workspace_bytes(device, call));
  const Array workspace(device, u8, {bytes});
  detail::Rehearsal rehearsal(timed, device, call);
  // On a GPU, the first run also fetches the code.
  for (int run = device.is_simulator() ? 1 : 0; run < 2; ++run) {
    rehearsal.launch(timed, {workspace.view().data, static_cast<size_t>(bytes)});
  }

  Timeline result;
  if (const auto card = device.card()) result.hertz = card->hertz;
  constexpr int a_warp = detail::timer_records_a_warp;
  std::vector<TimerRecord> records(detail::timer_bytes / sizeof(TimerRecord));
  // Each launch put its workspace before those of the earlier ones.
  for (size_t launch = entries.size(); launch-- > 0;) {
    const char* buffer = static_cast<char*>(workspace.view().data) + launch * detail::timer_bytes;
    device.download(records.data(), buffer, detail::timer_bytes);
    uint32_t start = records[0].began;
    for (size_t first = 0; first < records.size() && records[first].site != 0; first += a_warp) {
      if (static_cast<int32_t>(records[first].began - start) < 0) start = records[first].began;
    }
    for (int warp = 0; warp < detail::timed_warps; ++warp) {
      add_track(result, sites, warp, Records(records).subspan(warp * a_warp, a_warp), start);
    }
  }
  return result;
}

}  // namespace kiln
