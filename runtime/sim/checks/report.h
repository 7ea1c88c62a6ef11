#pragma once

#include <concepts>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/sim/machine/machine.h"

// The wording of findings.
namespace kiln::sim {

enum class Finding : uint8_t {
  race,
  deadlock,
  out_of_bounds,
  uninitialized,
  misaligned,
  missing_fence
};

inline void append(std::string& text, std::string_view part) { text += part; }
void append(std::string& text, std::integral auto part) { text += std::to_string(part); }

/// Strings and integers, joined.
template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string cat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}
std::string hex(uint64_t value);
/// "1 byte", "2 bytes".
std::string counted(int64_t count, std::string_view noun);

Error finding(Finding kind, const std::string& headline, const std::vector<std::string>& lines);
/// A race or a missing fence, which may be the cause of any other finding.
bool is_about_order(const Error& error);
[[noreturn]] void fail(Finding kind, const std::string& headline,
                       const std::vector<std::string>& lines);
/// For an operand that no GPU would accept, or that the simulator cannot model.
[[noreturn]] void refuse_step(const Warp& warp, const Instruction& in, int lane,
                              const std::string& reason);

/// The author's lines, innermost first. Lines in installed headers count only if there is no other.
std::vector<SourceLocation> frames(const Program& program, uint32_t pc);
/// "at gemm.cpp:14 by block 3, role producer, thread 0 (ld.shared.f32, PTX line 80)".
std::string describe_site(const Launch& launch, uint32_t pc, uint32_t cluster, uint32_t warp,
                          int lane);
std::string describe_site(const Launch& launch, uint32_t pc, const Stamp& stamp);
std::string describe_step(const Warp& warp, const Instruction& in, int lane);
/// An element of a block's shared memory, named as it is at `pc`.
std::string describe_shared(const Block& block, uint32_t offset, uint32_t pc);
/// The same for any byte; `owner` is null for global memory.
std::string describe_byte(const Launch& launch, const Block* owner, const uint8_t* byte,
                          uint32_t pc);
/// "phase 2, 1 of 4 arrivals and 512 bytes still owed".
std::string describe_state(const Mbarrier& barrier);

[[noreturn]] void report_conflict(Finding kind, const Access& access, const Record& earlier,
                                  const Record& later, const uint8_t* byte);
[[noreturn]] void report_early_visit(const Block& block, const Record& record, const uint8_t* byte);
[[noreturn]] void report_late_visit(const Block& block, const Record& record, const uint8_t* byte);
[[noreturn]] void report_deadlock(std::span<const Cluster* const> clusters, uint32_t not_started);
[[noreturn]] void report_step_limit(const Warp& warp);

}  // namespace kiln::sim
