#include "runtime/internal/progress.h"

#include <unistd.h>

#include <cstdio>

#include "runtime/internal/files.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr const char* erase_line = "\r\x1b[K";

Clock::time_point first_showing() {
  const std::string wish = environment("KILN_PROGRESS");
  if (wish == "1") return Clock::now();
  return wish != "0" && isatty(STDERR_FILENO) != 0 ? Clock::now() + 1s : Clock::time_point::max();
}

}  // namespace

Progress::Progress(std::string job, const char* unit)
    : job_(std::move(job)), unit_(unit), next_(first_showing()) {}

Progress::~Progress() {
  if (shown_) std::fputs(erase_line, stderr);
}

void Progress::step(uint64_t total) {
  const std::lock_guard lock(mutex_);
  ++done_;
  if (Clock::now() < next_) return;
  next_ = Clock::now() + 200ms;
  shown_ = true;
  std::fputs(concat(erase_line, job_, ": ", done_, " of ", total, " ", unit_).c_str(), stderr);
}

}  // namespace kiln::detail
