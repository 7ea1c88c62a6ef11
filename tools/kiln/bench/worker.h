#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

namespace kiln::bench {

/// A forked process that reports in lines. A fault ruins a process's CUDA context and a deadlock
/// never returns, so cases run in one of these, and their parent never touches the driver.
class Worker {
 public:
  using Send = std::function<void(const std::string& line)>;

  explicit Worker(const std::function<void(const Send&)>& work);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Kills the process.
  ~Worker();

  /// Throws if the process dies, or sends nothing for that long.
  std::string receive(double timeout_seconds);

 private:
  pid_t process_ = -1;
  int pipe_ = -1;
  std::string received_;
};

}  // namespace kiln::bench
