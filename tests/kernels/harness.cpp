#include "tests/kernels/harness.h"

#include <algorithm>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "kernels/library.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "tools/kiln/bench/reference.h"

namespace kiln::test {
namespace {

/// What lies between and around a tensor's elements. It is large enough to ruin any result.
constexpr double filler = 112;

int64_t count_of(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::mt19937_64& engine() {
  static std::map<std::string, std::mt19937_64> engines;
  return engines[Catch::getResultCapture().getCurrentTestName()];
}

double rounded(DType dtype, double value) {
  alignas(8) char element[8];
  encode(dtype, value, element);
  return decode(dtype, element);
}

/// A tensor on a device, inside a larger allocation.
class Placed {
 public:
  Placed(Device& device, const Data& data) : shape_(data.shape), strides_(data.shape.size()) {
    const size_t rank = shape_.size();
    int64_t span = data.storage == Storage::reversed ? 2 : 1;
    for (size_t i = 0; i < rank; ++i) {
      const size_t axis = data.storage == Storage::transposed ? i : rank - 1 - i;
      strides_[axis] = data.storage == Storage::reversed ? -span : span;
      if (strides_[axis] < 0 && shape_[axis] > 0) offset_ += (shape_[axis] - 1) * span;
      span *= std::max<int64_t>(shape_[axis], 1);
      if (data.storage == Storage::odd) span += 1 + span % 2;
    }
    offset_ += data.storage == Storage::odd;
    std::vector<double> memory(span + 2 * margin, filler);
    for (size_t i = 0; i < data.values.size(); ++i) memory[place_of(i)] = data.values[i];
    memory_.emplace(device, data.dtype, std::vector{std::ssize(memory)}, memory);
  }

  Array tensor() const { return memory_->strided(shape_, strides_, offset_); }

  std::vector<double> read_and_check_surroundings() const {
    std::vector<double> memory = memory_->doubles(), values(count_of(shape_));
    const double untouched = rounded(memory_->dtype(), filler);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = std::exchange(memory[place_of(i)], untouched);
    REQUIRE(std::ranges::count(memory, untouched) == std::ssize(memory));
    return values;
  }

 private:
  static constexpr int64_t margin = 32;

  int64_t place_of(int64_t index) const {
    int64_t place = offset_;
    for (size_t axis = shape_.size(); axis-- > 0; index /= shape_[axis])
      place += index % shape_[axis] * strides_[axis];
    return place;
  }

  std::vector<int64_t> shape_, strides_;
  int64_t offset_ = margin;
  std::optional<Array> memory_;
};

/// KILN_TEST_TARGET moves all of Hopper's trials to another target.
std::string target_of(const Trial& trial) {
  const char* other = std::getenv("KILN_TEST_TARGET");
  return other != nullptr && trial.target == "sm_90a" ? other : trial.target;
}

Device& simulator_for(const Trial& trial) {
  static std::map<std::pair<std::string, int>, std::unique_ptr<Device>> simulators;
  const std::string target = target_of(trial);
  std::unique_ptr<Device>& device = simulators[{target, trial.max_cluster}];
  if (!device)
    device = make_simulator({.target = target, .sms = 8, .max_cluster = trial.max_cluster});
  return *device;
}

std::vector<Data> run_on(Device& device, const Trial& trial) {
  const Kernel& kernel = trial.own != nullptr ? *trial.own : library_kernel(trial.kernel);
  std::vector<Placed> named_tensors;
  std::vector<Named> settings = trial.settings;
  for (const auto& [name, input] : trial.named_inputs)
    settings.push_back({name, named_tensors.emplace_back(device, input).tensor()});
  std::vector<Placed> tensors;
  std::vector<Argument> arguments;
  for (const Data& input : trial.inputs)
    arguments.emplace_back(tensors.emplace_back(device, input).tensor());
  std::vector<Data> outputs;
  for (const TensorView& view : kernel.outputs(device, {arguments, settings})) {
    outputs.push_back(
        {view.dtype, {view.shape.begin(), view.shape.begin() + view.rank}, {}, trial.outputs});
    arguments.emplace_back(tensors.emplace_back(device, outputs.back()).tensor());
  }
  kernel.launch(device, {arguments, settings});
  CHECK(kernel.variant(device.target(), {arguments, settings})->warnings ==
        std::vector<std::string>());
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i].values = tensors[trial.inputs.size() + i].read_and_check_surroundings();
  if (!outputs.empty()) return outputs;
  Data written = trial.inputs.at(0);
  written.values = tensors[0].read_and_check_surroundings();
  return {written};
}

std::string describe(const Trial& trial) {
  static constexpr const char* storages[] = {"", " odd", " transposed", " reversed"};
  std::string text = trial.kernel + " for " + target_of(trial) + ":";
  for (const Data& input : trial.inputs) {
    text += " " + std::string(name_of(input.dtype)) + "[";
    for (const int64_t extent : input.shape) text += std::to_string(extent) + ",";
    text += std::string("]") + storages[static_cast<int>(input.storage)];
  }
  for (const auto& [name, value] : trial.settings)
    text += " " + std::string(name) + "=" +
            std::to_string(value.real + static_cast<double>(value.integer));
  return text + " into outputs" + storages[static_cast<int>(trial.outputs)];
}

}  // namespace

Data Data::with(double value, std::initializer_list<int64_t> indices) const {
  Data changed = *this;
  for (const int64_t index : indices) changed.values.at(index) = value;
  return changed;
}

Data normal(DType dtype, const std::vector<int64_t>& shape, double mean, double deviation) {
  Data data{dtype, shape, std::vector<double>(count_of(shape))};
  std::normal_distribution<double> distribution(mean, deviation);
  std::mt19937_64& source = engine();
  for (double& value : data.values) value = rounded(dtype, distribution(source));
  return data;
}

Data integers(DType dtype, const std::vector<int64_t>& shape, int64_t lowest, int64_t highest) {
  Data data{dtype, shape, std::vector<double>(count_of(shape))};
  std::mt19937_64& source = engine();
  for (double& value : data.values)
    value = static_cast<double>(lowest + static_cast<int64_t>(source() % (highest - lowest + 1)));
  return data;
}

void check(const Trial& trial) {
  INFO(describe(trial));
  bench::Problem problem;
  for (const Data& input : trial.inputs)
    problem.tensors.push_back(
        {input.shape, [&input](int64_t i) { return input.values.at(i); }, input.dtype});
  problem.set_numbers(library_kernel(trial.kernel).parameters(), trial.settings);

  std::vector<Device*> devices = {&simulator_for(trial)};
  if (has_gpu() && gpu().target() == target_of(trial)) devices.push_back(&gpu());
  for (Device* device : devices) {
    INFO(device->name());
    std::vector<Data> outputs;
    CHECK_NOTHROW(outputs = run_on(*device, trial));
    if (outputs.empty()) continue;
    const bench::Reference reference = bench::reference_for(trial.kernel, problem);
    REQUIRE(reference);
    for (int output = 0; output < std::ssize(outputs); ++output) {
      const auto& [dtype, shape, values, storage] = outputs[output];
      for (int64_t index = 0; index < std::ssize(values); ++index) {
        const bench::Expected expected = reference(output, index);
        if (expected.admits(values[index], dtype)) continue;
        FAIL_CHECK("element " << index << " of output " << output << " is " << values[index]
                              << ", not " << expected.value << ": off by "
                              << values[index] - expected.value);
        break;
      }
    }
  }
}

std::vector<Data> results(const Trial& trial) {
  INFO(describe(trial));
  return run_on(simulator_for(trial), trial);
}

void for_each_result(const Trial& trial,
                     const std::function<void(const std::vector<Data>&)>& judge) {
  INFO(describe(trial));
  const auto run = [&](Device& device) {
    INFO(device.name());
    std::vector<Data> outputs;
    CHECK_NOTHROW(outputs = run_on(device, trial));
    if (!outputs.empty()) judge(outputs);
  };
  run(simulator_for(trial));
  if (has_gpu() && gpu().target() == target_of(trial)) run(gpu());
}

void check_refused(const Trial& trial, const std::string& cause) {
  INFO(describe(trial));
  CHECK_THROWS_WITH(results(trial), Catch::Matchers::ContainsSubstring(cause));
}

}  // namespace kiln::test
