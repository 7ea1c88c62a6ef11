#pragma once

#include <cstdint>
#include <string_view>

// What a kernel that is compiled with timers leaves for `timeline`. Each launch has a zeroed
// workspace, before the author's own, with `timer_records_a_warp` records for each warp of block 0.
namespace kiln::detail {

struct TimerRecord {
  uint32_t began, ended;  ///< On the SM's clock.
  uint32_t site;          ///< From 1.
  int32_t stage;          ///< A barrier's index, or -1.
};

inline constexpr int timer_records_a_warp = 4096, timed_warps = 32;
inline constexpr int64_t timer_bytes = sizeof(TimerRecord) * timer_records_a_warp * timed_warps;

/// Begins a comment in the PTX, whose fields are parted by `|`: the site's number, the entry, the
/// role's name, its first warp, its warps, its copies, what is waited for, and the author's line.
inline constexpr std::string_view timer_site_comment = "// kiln-timer|";
/// In place of what is waited for, at a warp's first and last records.
inline constexpr std::string_view timer_edge = "edge";

}  // namespace kiln::detail
