// Compares a backward kernel with finite differences of its forward kernel.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <set>

#include "runtime/error.h"
#include "tools/kiln/backward.h"
#include "tools/kiln/commands.h"

namespace kiln::cli {
namespace {

using Numbers = std::vector<double>;

constexpr size_t samples = 16;  // Of each input. Each takes two runs of the forward kernel.

double epsilon_of(DType type) { return type == f64 ? 0x1p-52 : 0x1p-23; }

class Checker {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a check must repeat.
  Checker(const Kernel& forward, Device& device, std::vector<Input> inputs)
      : forward_(forward), device_(device), inputs_(std::move(inputs)) {
    std::vector<bool> described;
    for (const Input& input : inputs_) described.push_back(!input.contents);
    const std::vector<Array> files = upload_files(inputs_, device);
    auto file = files.begin();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      Input& input = inputs_[i];
      if (!input.is_tensor()) continue;
      input.value =
          arrays_.emplace(i, described[i] ? random(input.value.tensor) : *file++).first->second;
    }
    outputs_ = run_call(forward, device, OwnedCall(inputs_));
    for (const Array& output : outputs_) {
      grads_.push_back(random(output));
      note_precision(output.dtype());
    }
  }

  /// Prints a line for each gradient, and throws at one that is wrong.
  void check(const Kernel& backward) {
    const std::vector<Named> arguments =
        backward_arguments(forward_, backward, inputs_, {outputs_.begin(), outputs_.end()},
                           {grads_.begin(), grads_.end()});
    const std::vector<Array> gradients = run_call(backward, device_, {.named = arguments});
    const std::vector<int> targets = Pairing(forward_, backward).gradients;
    if (gradients.size() != targets.size())
      throw Error(fmt::format("{} has {} outputs, for {} gradients", backward.name(),
                              gradients.size(), targets.size()));
    for (size_t k = 0; k < targets.size(); ++k) {
      const auto input =
          std::ranges::find(inputs_, forward_.parameters()[targets[k]].name, &Input::name);
      if (input != inputs_.end() && is_float(input->value.tensor.dtype))
        check_gradient(input - inputs_.begin(), gradients[k]);
    }
  }

 private:
  /// Integers are 0 or 1, which most kernels take as labels or masks.
  Array random(const TensorView& like) {
    Numbers values(element_count(shape_of(like)));
    for (double& value : values)
      value = is_float(like.dtype) ? std::normal_distribution()(generator_)
                                   : static_cast<double>(generator_() % 2);
    return {device_, like.dtype, shape_of(like), values};
  }

  void note_precision(DType type) {
    if (is_float(type) && type != f32 && type != f64)
      throw Error(fmt::format("finite differences need f32 or f64, not {}; try --dtype f64",
                              name_of(type)));
    if (is_float(type)) epsilon_ = std::max(epsilon_, epsilon_of(type));
  }

  struct Slope {
    double value = 0, noise = 0;
  };

  /// Of the outputs' dot product with `grads_`, as one element of an input moves by `step`.
  Slope slope(size_t input, Numbers values, size_t element, double step) const {
    const Array& original = arrays_.at(input);
    const double before = values[element];
    values[element] += step;
    const Array moved(device_, original.dtype(), original.shape(), values);
    step = moved.doubles()[element] - before;
    std::vector<Input> inputs = inputs_;
    inputs[input].value = moved;
    const std::vector<Array> outputs = run_call(forward_, device_, OwnedCall(inputs));
    Slope found;
    for (size_t k = 0; k < outputs.size(); ++k) {
      if (!is_float(outputs[k].dtype())) continue;
      const Numbers now = outputs[k].doubles(), then = outputs_[k].doubles(),
                    grad = grads_[k].doubles();
      for (size_t i = 0; i < now.size(); ++i) {
        if (now[i] == then[i]) continue;
        found.value += grad[i] * (now[i] - then[i]) / step;
        found.noise = std::hypot(found.noise, epsilon_ * grad[i] * (1 + std::abs(then[i])) / step);
      }
    }
    return found;
  }

  void check_gradient(size_t input, const Array& gradient) {
    const std::string_view name = inputs_[input].name;
    const Array& original = arrays_.at(input);
    note_precision(original.dtype());
    if (gradient.shape() != original.shape())
      throw Error(fmt::format("the gradient of {} is {}, but {} is {}", name,
                              describe(gradient.view()), name, describe(original.view())),
                  Error::Kind::failure);
    const Numbers values = original.doubles(), claimed = gradient.doubles();
    std::set<size_t> chosen;
    if (!values.empty()) chosen = {0, values.size() - 1};
    while (chosen.size() < std::min(samples, values.size()))
      chosen.insert(generator_() % values.size());
    for (const size_t element : chosen) {
      const double relative = std::cbrt(epsilon_),
                   step = relative * std::max(1.0, std::abs(values[element]));
      // The derivative lies between the slopes on either side, at a kink too.
      const Slope left = slope(input, values, element, -step),
                  right = slope(input, values, element, step);
      const double middle = (left.value + right.value) / 2;
      const double allowed = std::abs(left.value - right.value) / 2 + relative * std::abs(middle) +
                             8 * std::max({left.noise, right.noise, epsilon_ / step});
      if (!(std::abs(claimed[element] - middle) <= allowed))
        throw Error(
            fmt::format("element {} of the gradient of {} is {:.7g}, but finite differences "
                        "give {:.7g}, to within {:.2g}",
                        element, name, claimed[element], middle, allowed),
            Error::Kind::failure);
    }
    std::cout << name << ": right at " << chosen.size() << " of " << values.size() << " elements\n";
  }

  const Kernel& forward_;
  Device& device_;
  std::vector<Input> inputs_;
  std::map<size_t, Array> arrays_;
  std::vector<Array> outputs_, grads_;
  std::mt19937 generator_;
  double epsilon_ = epsilon_of(f64);
};

int gradcheck(const CommandLine& line) {
  if (line.words().empty()) throw Error("gradcheck needs a kernel's name; `kiln list` shows them");
  const Catalog kernels(line);
  const Kernel& forward = kernels.find(line.words()[0]);
  const Kernel& backward = backward_of(kernels, line.words()[0]);
  std::vector<Input> inputs =
      parse_inputs(forward, std::span(line.words()).subspan(1), chosen_dtype(line));
  const std::shared_ptr<Device> device = open_device(line);
  Checker(forward, *device, std::move(inputs)).check(backward);
  return 0;
}

}  // namespace

Command gradcheck_command() {
  return {"gradcheck", "KERNEL INPUT... [KEY=VALUE...]",
          "Check a kernel's backward kernel against finite differences.\n"
          "An INPUT is a file, or a description such as f64[8,100], which gets random numbers.\n"
          "  --load FILE       take kernels from a .cpp, a shared library or a bundle\n"
          "  --device gpu|sim  by default the GPU, if there is one\n"
          "  --dtype f64       convert floating inputs; only f32 and f64 are precise enough",
          with_common_options({}), gradcheck};
}

}  // namespace kiln::cli
