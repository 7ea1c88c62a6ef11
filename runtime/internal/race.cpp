#include "runtime/internal/race.h"

#include <algorithm>
#include <chrono>

namespace kiln::detail {

std::vector<double> race(Device& device, std::span<const std::function<void()>> contenders,
                         double seconds) {
  constexpr double batch_seconds = 2e-3, longest_batch = 48;
  std::vector<int> runs;
  for (const auto& contender : contenders) {
    const double estimate = device.time(contender, 1) + 1e-9;
    runs.push_back(static_cast<int>(std::clamp(batch_seconds / estimate, 1.0, longest_batch)));
  }

  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  std::vector<std::vector<double>> samples(contenders.size());
  for (size_t round = 0; round < 3 || (round < 1000 && Clock::now() < deadline); ++round) {
    for (size_t place = 0; place < contenders.size(); ++place) {
      const size_t i = (round + place) % contenders.size();
      samples[i].push_back(device.time(contenders[i], runs[i]));
    }
  }
  std::vector<double> medians;
  for (const std::vector<double>& all : samples) {
    // The first quarter of the rounds only brings the card to its steady state.
    std::vector<double> times(all.begin() + std::ssize(all) / 4, all.end());
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

}  // namespace kiln::detail
