// An element is unwritten if it still holds what it was filled with, in two runs with different
// fillings. The second run is made only if the first leaves an element in doubt.

#include "tools/kiln/unwritten.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "runtime/error.h"
#include "runtime/plan.h"

namespace kiln::cli {
namespace {

std::vector<Array> run_on(uint8_t filling, const Kernel& kernel, Device& device, OwnedCall call) {
  std::vector<Array> outputs;
  for (const TensorView& type : kernel.outputs(device, call))
    outputs.emplace_back(device, type.dtype, shape_of(type));
  for (const Array& output : outputs) {
    if (bytes_of(output) > 0) device.fill(output.view().data, filling, bytes_of(output), nullptr);
    call.positional.emplace_back(output);
  }
  kernel.launch(device, call);
  return outputs;
}

std::vector<bool> untouched(const Array& output, uint8_t filling) {
  const std::vector<std::byte> bytes = output.bytes();
  const int size = size_of(output.dtype());
  std::vector<bool> elements;
  for (auto at = bytes.begin(); at != bytes.end(); at += size)
    elements.push_back(std::count(at, at + size, std::byte{filling}) == size);
  return elements;
}

[[noreturn]] void report(size_t number, const Array& output, int64_t element) {
  std::vector<int64_t> index = output.shape();
  for (auto axis = index.rbegin(); axis != index.rend(); ++axis)
    element /= std::exchange(*axis, element % *axis);
  throw Error(fmt::format("uninitialized: the kernel never writes output {}[{}]\n"
                          "  check that the grid covers the output, and that each tile is stored",
                          number, fmt::join(index, ",")),
              Error::Kind::finding);
}

}  // namespace

std::vector<Array> run_and_check_written(const Kernel& kernel, Device& device,
                                         const std::vector<Input>& inputs) {
  constexpr uint8_t first_filling = 0xA5, second_filling = 0x5A;
  // A kernel may write its inputs, so the second run needs copies of its own.
  std::vector<Input> again = inputs;
  std::vector<Array> copies;
  const auto variant = kernel.variant(device.target(), OwnedCall(inputs));
  for (Input& input : again) {
    const auto parameter = std::ranges::find(kernel.parameters(), input.name, &Parameter::name);
    if (!variant->plan.signature[parameter - kernel.parameters().begin()].written) continue;
    TensorView& tensor = input.value.tensor;
    void* copy = copies.emplace_back(device, tensor.dtype, shape_of(tensor)).view().data;
    if (copy != nullptr) device.copy(copy, tensor.data, bytes_of(tensor));
    tensor.data = copy;
  }

  const std::vector<Array> outputs = run_on(first_filling, kernel, device, OwnedCall(inputs));
  std::vector<Array> others;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::vector<bool> doubtful = untouched(outputs[i], first_filling);
    if (std::count(doubtful.begin(), doubtful.end(), true) == 0) continue;
    if (others.empty()) others = run_on(second_filling, kernel, device, OwnedCall(again));
    const std::vector<bool> confirmed = untouched(others[i], second_filling);
    for (size_t element = 0; element < doubtful.size(); ++element)
      if (doubtful[element] && confirmed[element]) report(i, outputs[i], element);
  }
  return outputs;
}

}  // namespace kiln::cli
