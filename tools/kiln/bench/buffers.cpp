#include "tools/kiln/bench/buffers.h"

#include <algorithm>
#include <map>
#include <random>

#include "tools/kiln/inputs.h"

namespace kiln::bench {
namespace {

constexpr int64_t period_length = 524287;

/// Extends the first `filled` bytes over `total` by doubling.
void repeat(Rig& rig, char* memory, size_t filled, size_t total) {
  for (; filled < total; filled *= 2)
    rig.copy(memory + filled, memory, std::min(filled, total - filled));
}

}  // namespace

Pattern Pattern::random(DType dtype, int64_t bound, int seed) {
  static std::map<std::pair<DType, int64_t>, std::shared_ptr<const HostTensor>> periods;
  auto& period = periods[{dtype, is_float(dtype) ? 0 : bound}];
  if (!period) {
    HostTensor values{dtype, {period_length}, std::string(period_length * size_of(dtype), 0)};
    std::mt19937_64 engine(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
    std::normal_distribution<double> normal;
    for (int64_t i = 0; i < period_length; ++i)
      encode(dtype, is_float(dtype) ? normal(engine) : static_cast<double>(engine() % bound),
             &values.bytes[i * size_of(dtype)]);
    period = std::make_shared<const HostTensor>(std::move(values));
  }
  return {period, int64_t{seed} * 200'003 % period_length};
}

std::function<double(int64_t)> Pattern::reader() const {
  const int width = size_of(period->dtype);
  auto values = std::make_shared<std::vector<double>>(period->bytes.size() / width);
  for (size_t i = 0; i < values->size(); ++i)
    (*values)[i] = decode(period->dtype, &period->bytes[(start + i) % values->size() * width]);
  if (values->size() == period_length)
    return [values](int64_t offset) { return (*values)[offset % period_length]; };
  return [values](int64_t offset) { return (*values)[offset % values->size()]; };
}

Rotation::Rotation(Rig& rig, const TensorView& tensor, size_t copies)
    : rig_(&rig),
      tensor_(tensor),
      bytes_(cli::bytes_of(tensor)),
      pitch_((bytes_ / 1024 + 1) * 1024),
      copies_(copies),
      memory_(rig.device().allocate(pitch_ * copies),
              [device = &rig.device()](void* memory) { device->release(memory); }) {
  tensor_.device = rig.device().ordinal();
}

size_t Rotation::copies_for(const Rig& rig, size_t bytes) {
  return std::clamp<size_t>(4 * rig.l2_bytes() / (bytes + 1) + 1, 2, 4096);
}

TensorView Rotation::operator[](size_t turn) const {
  TensorView view = tensor_;
  view.data = static_cast<char*>(memory_.get()) + turn % copies_ * pitch_;
  return view;
}

void Rotation::fill(const Pattern& pattern) const {
  if (bytes_ == 0) return;
  const std::string& period = pattern.period->bytes;
  const size_t start = pattern.start * size_of(tensor_.dtype);
  const std::string first = period.substr(start) + period.substr(0, start);
  auto* memory = static_cast<char*>(memory_.get());
  rig_->device().upload(memory, first.data(), std::min(first.size(), bytes_));
  repeat(*rig_, memory, first.size(), bytes_);
  repeat(*rig_, memory, pitch_, pitch_ * copies_);
}

void Rotation::poison() const {
  rig_->device().fill(memory_.get(), 0xff, pitch_ * copies_, nullptr);
}

}  // namespace kiln::bench
