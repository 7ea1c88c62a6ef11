// Hands clusters to host threads. A thread runs one cluster until it ends; if the cluster is stuck
// and the card has room, the thread takes another as well. Nothing is ever woken: a warp that waits
// just tries again in the next round, and a deadlock is many rounds in which nobody gets anywhere.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <thread>

#include "runtime/internal/progress.h"
#include "runtime/sim/checks/report.h"
#include "runtime/sim/checks/traffic.h"
#include "runtime/sim/machine/machine.h"
#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

constexpr int idle_rounds_before_another_cluster = 4;
// Enough for a loop that polls a bounded number of times to give up.
constexpr int idle_rounds_before_deadlock = 4096;
// Shorter launches are over before threads would pay for themselves.
constexpr auto solo_time = std::chrono::milliseconds(2);

/// Whether blocks can tell which others are running: by waiting for them, or by their SM's number.
bool depends_on_residency(const Program& program) {
  const auto can_poll = [](const Instruction& in) {
    return in.order != Order::weak && in.outputs > 0 && !in.result_unused &&
           (in.space == Space::global || in.space == Space::generic);
  };
  const auto names_sm = [sm = special_register("%smid").value](const SpecialRow& special) {
    return special.value == sm;
  };
  return std::ranges::any_of(program.code, can_poll) ||
         std::ranges::any_of(program.specials, names_sm);
}

class Scheduler {
 public:
  explicit Scheduler(Launch& launch) : launch_(launch), room_(launch.resident_clusters) {}

  void run() {
    work(true);
    for (std::thread& thread : helpers_) thread.join();
    if (launch_.deferred && !error_is_race_) throw Error(*launch_.deferred);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  using Clusters = std::vector<std::unique_ptr<Cluster>>;

  void work(bool is_first) {
    Clusters running;
    try {
      serve(running, is_first);
    } catch (const Error& error) {
      stop(is_about_order(error));
    } catch (...) {
      stop(false);
    }
  }

  void stop(bool is_race) {
    const std::lock_guard lock(mutex_);
    if (!error_ || (is_race && !error_is_race_)) {
      error_ = std::current_exception();
      error_is_race_ = is_race;
    }
    stopped_ = true;
    changed_.notify_all();
  }

  void serve(Clusters& running, bool may_recruit) {
    const auto started = std::chrono::steady_clock::now();
    std::unique_ptr<Cluster> spare;
    uint64_t seen = 0;
    int idle_rounds = 0;
    while (!stopped_) {
      if (running.empty() || idle_rounds >= idle_rounds_before_another_cluster) {
        if (const std::optional<uint32_t> index = admit(running.empty())) {
          running.push_back(spare ? std::move(spare) : std::make_unique<Cluster>(launch_));
          running.back()->start(*index);
        } else if (running.empty()) {
          return;
        }
      }
      bool progressed = false;
      for (std::unique_ptr<Cluster>& cluster : running) {
        progressed |= cluster->run_round() == Turn::progressed;
        if (!cluster->finished()) continue;
        add_traffic(*cluster);
        spare = std::move(cluster);
        --resident_;
        meter_.step(launch_.clusters);
      }
      std::erase(running, nullptr);
      if (progressed) progress_.fetch_add(1, std::memory_order_release);
      const uint64_t now = progress_.load(std::memory_order_acquire);
      // Others' progress restarts the count, but does not hide that these clusters are stuck.
      idle_rounds = progressed    ? 0
                    : now == seen ? idle_rounds + 1
                                  : std::min(idle_rounds + 1, idle_rounds_before_another_cluster);
      seen = now;
      if (idle_rounds > idle_rounds_before_deadlock) wait_for_others(running, seen);
      // On a busy machine each yield costs a time slice, so they get rarer.
      if (idle_rounds >= idle_rounds_before_another_cluster &&
          std::has_single_bit<unsigned>(idle_rounds))
        std::this_thread::yield();
      if (may_recruit && std::chrono::steady_clock::now() - started > solo_time) {
        may_recruit = false;
        recruit();
      }
    }
  }

  /// The next cluster, if there is one and it fits. A thread with no other then retires.
  std::optional<uint32_t> admit(bool has_none) {
    const std::scoped_lock lock(mutex_, launch_.mutex);
    if (not_started() > 0 && resident_ < room_) {
      ++resident_;
      return launch_.started++;
    }
    if (has_none) --workers_;
    return std::nullopt;
  }

  uint32_t not_started() const { return launch_.clusters - launch_.started - launch_.cancelled; }

  void recruit() {
    const std::scoped_lock lock(mutex_, launch_.mutex);
    const uint32_t threads =
        launch_.options.threads > 0 ? launch_.options.threads : std::thread::hardware_concurrency();
    // A small card need not leave cores idle, where no block could tell.
    if (!depends_on_residency(launch_.program)) room_ = std::max(room_, threads);
    while (workers_ < std::min({threads, room_, not_started() + 1})) {
      helpers_.emplace_back([this] { work(false); });
      ++workers_;
    }
  }

  void wait_for_others(const Clusters& running, uint64_t seen) {
    std::unique_lock lock(mutex_);
    if (progress_ != seen) return;
    if (std::exchange(stuck_at_, seen) != seen) stuck_.clear();
    stuck_.push_back(&running);
    while (!stopped_ && progress_ == seen) {
      if (stuck_.size() == workers_) {
        std::vector<const Cluster*> all;
        for (const Clusters* some : stuck_)
          for (const std::unique_ptr<Cluster>& cluster : *some) all.push_back(cluster.get());
        std::sort(all.begin(), all.end(), [](auto* a, auto* b) { return a->index < b->index; });
        std::erase(stuck_, &running);
        report_deadlock(all, not_started());
      }
      changed_.wait_for(lock, std::chrono::milliseconds(1));
    }
    std::erase(stuck_, &running);
  }

  Launch& launch_;
  detail::Progress meter_{"simulating", "blocks or clusters"};
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<uint32_t> resident_ = 0;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> helpers_;
  uint32_t room_, workers_ = 1;
  uint64_t stuck_at_ = 0;
  std::vector<const Clusters*> stuck_;
  std::exception_ptr error_;
  bool error_is_race_ = false;
};

}  // namespace

void Launch::defer(const Error& error) {
  const std::lock_guard lock(mutex);
  if (!deferred) deferred = error;
  deferring = true;
}

std::optional<uint32_t> Launch::cancel_cluster() {
  const std::lock_guard lock(mutex);
  // A GPU would have started the first wave, however few host threads there are.
  if (clusters - cancelled <= std::max(started, resident_clusters)) return std::nullopt;
  return clusters - ++cancelled;
}

void Launch::print(std::string_view text) {
  const std::lock_guard lock(mutex);
  if (options.print) return options.print(text);
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

void run(Launch& launch) { Scheduler(launch).run(); }

}  // namespace kiln::sim
