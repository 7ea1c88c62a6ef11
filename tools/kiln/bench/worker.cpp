#include "tools/kiln/bench/worker.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>

#include "runtime/error.h"

namespace kiln::bench {
namespace {

[[noreturn]] void fail(const std::string& message) { throw Error(message, Error::Kind::failure); }

}  // namespace

Worker::Worker(const std::function<void(const Send&)>& work) {
  int ends[2];
  std::fflush(nullptr);
  if (pipe(ends) != 0) fail(std::string("cannot make a pipe: ") + std::strerror(errno));
  process_ = fork();
  if (process_ < 0) fail(std::string("cannot start a process: ") + std::strerror(errno));
  if (process_ > 0) {
    close(ends[1]);
    pipe_ = ends[0];
    return;
  }
  close(ends[0]);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // What a kernel prints must stay out of the results.
  try {
    work([&](const std::string& line) { dprintf(ends[1], "%s\n", line.c_str()); });
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

Worker::~Worker() {
  close(pipe_);
  if (process_ < 0) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

std::string Worker::receive(double timeout_seconds) {
  while (received_.find('\n') == std::string::npos) {
    pollfd waiting{.fd = pipe_, .events = POLLIN};
    const int ready = poll(&waiting, 1, static_cast<int>(timeout_seconds * 1000));
    if (ready < 0 && errno == EINTR) continue;
    if (ready == 0)
      fail((std::ostringstream() << "stopped after " << timeout_seconds << " s; see --timeout")
               .str());
    char chunk[4096];
    const ssize_t count = read(pipe_, chunk, sizeof chunk);
    if (count <= 0) {
      int status = 0;
      waitpid(std::exchange(process_, -1), &status, 0);
      fail(WIFSIGNALED(status) ? std::string("crashed: ") + strsignal(WTERMSIG(status))
                               : "exited with status " + std::to_string(WEXITSTATUS(status)));
    }
    received_.append(chunk, count);
  }
  std::string line = received_.substr(0, received_.find('\n'));
  received_.erase(0, line.size() + 1);
  return line;
}

}  // namespace kiln::bench
