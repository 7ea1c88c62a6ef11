#include "tools/kiln/bench/check.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <sstream>

#include "runtime/error.h"
#include "tools/kiln/inputs.h"

namespace kiln::bench {
namespace {

/// A stretch of a tensor, on the host.
class Window {
 public:
  Window(Device& device, const TensorView& tensor)
      : device_(device), tensor_(tensor), width_(size_of(tensor.dtype)) {}

  void move_to(int64_t first, int64_t count) {
    bytes_.resize(count * width_);
    device_.download(bytes_.data(), static_cast<char*>(tensor_.data) + first * width_,
                     bytes_.size());
  }
  double operator[](int64_t i) const { return decode(tensor_.dtype, &bytes_[i * width_]); }
  bool same_bits(const Window& other, int64_t first, int64_t count) const {
    return std::memcmp(&bytes_[first * width_], &other.bytes_[first * width_], count * width_) == 0;
  }

 private:
  Device& device_;
  const TensorView& tensor_;
  int64_t width_;
  std::vector<char> bytes_;
};

[[noreturn]] void refuse(const TensorView& tensor, int64_t index, double actual, double expected,
                         const std::string& source) {
  std::string place;
  for (int axis = tensor.rank - 1; axis >= 0; index /= tensor.shape[axis--])
    place = (axis > 0 ? "," : "") + std::to_string(index % tensor.shape[axis]) + place;
  std::ostringstream message;
  message.precision(9);
  message << "wrong result: element [" << place << "] of " << describe(tensor) << " is " << actual
          << ", but " << source << " gives " << expected;
  throw Error(message.str(), Error::Kind::failure);
}

double root_mean_square(const Window& window, int64_t first, int64_t end) {
  double sum = 0, terms = 0;
  for (int64_t i = first; i < end; i += (end - first) / 4096 + 1) {
    if (!std::isfinite(window[i])) continue;
    sum += window[i] * window[i];
    ++terms;
  }
  return terms > 0 ? std::sqrt(sum / terms) : 0;
}

}  // namespace

void check_samples(Device& device, const TensorView& tensor, int output,
                   const Reference& reference) {
  using Clock = std::chrono::steady_clock;
  const int64_t count = cli::element_count(cli::shape_of(tensor));
  if (count == 0) return;
  const int64_t run = std::min<int64_t>(count, 40);
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(40);
  std::mt19937_64 engine(count);
  Window window(device, tensor);
  for (int sample = 0; sample < 3 || (sample < 256 && Clock::now() < deadline); ++sample) {
    const int64_t first = sample < 2 ? sample * (count - run) : engine() % (count - run + 1);
    window.move_to(first, run);
    // One element can cost a pass over a long row, so the deadline cuts runs short too.
    for (int64_t i = run - 1; i >= 0 && (i == run - 1 || Clock::now() < deadline); --i) {
      const Expected expected = reference(output, first + i);
      if (!expected.admits(window[i], tensor.dtype))
        refuse(tensor, first + i, window[i], expected.value, "the reference");
    }
  }
}

void check_equal(Device& device, const TensorView& ours, const TensorView& theirs,
                 const std::string& peer) {
  constexpr int64_t chunk = 1 << 23, group = 16;
  if (describe(ours) != describe(theirs))
    throw Error("an output is " + describe(ours) + ", but " + peer + "'s is " + describe(theirs));
  const int64_t count = cli::element_count(cli::shape_of(ours));
  const double epsilon = epsilon_of(ours.dtype);
  Window left(device, ours), right(device, theirs);
  for (int64_t first = 0; first < count; first += chunk) {
    const int64_t size = std::min(chunk, count - first);
    left.move_to(first, size);
    right.move_to(first, size);
    const double typical = root_mean_square(right, 0, size);
    for (int64_t start = 0; start < size; start += group) {
      const int64_t end = std::min(start + group, size);
      if (left.same_bits(right, start, end - start)) continue;
      // A sum's error goes with the size of its neighbours, however near zero the sum itself falls.
      // For a narrow type that error is a partial sum's rounding; for a wide one it builds up.
      const double floor = (size_of(ours.dtype) < 4 ? 4 : 1024) * epsilon *
                           std::max(typical, root_mean_square(right, start, end));
      for (int64_t i = start; i < end; ++i) {
        const double a = left[i], b = right[i];
        if (a == b || (std::isnan(a) && std::isnan(b))) continue;
        if (!std::isfinite(b) || !(std::abs(a - b) <= 2 * epsilon * std::abs(b) + floor))
          refuse(ours, first + i, a, b, peer);
      }
    }
  }
}

}  // namespace kiln::bench
