#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

#include "runtime/api.h"

namespace kiln::detail {

/// One line on standard error that counts a long job's steps, and is erased at the end. It appears
/// on a terminal after a second. KILN_PROGRESS=1 shows it at once and anywhere, and 0 never.
class KILN_API Progress {
 public:
  Progress(std::string job, const char* unit);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Counts one more step as done. Any thread may call it, and the total may grow.
  void step(uint64_t total);

 private:
  std::string job_;
  const char* unit_;
  uint64_t done_ = 0;
  bool shown_ = false;
  std::chrono::steady_clock::time_point next_;
  std::mutex mutex_;
};

}  // namespace kiln::detail
