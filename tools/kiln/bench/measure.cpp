#include "tools/kiln/bench/measure.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "runtime/plan.h"
#include "tools/kiln/bench/check.h"
#include "tools/kiln/command_line.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/inputs.h"

namespace kiln::bench {
namespace {

using cli::Input;
using cli::OwnedCall;

std::vector<Input> inputs_of(const Kernel& kernel, const Case& words, const Settings& settings) {
  return cli::parse_inputs(kernel, std::span(words).subspan(1), settings.dtype);
}

/// The rival takes the case's inputs, and those of its settings that it has too.
std::vector<Input> rival_inputs(const Kernel& rival, Case words, const Settings& settings) {
  std::erase_if(words, [&](const std::string& word) {
    return cli::is_setting(word) &&
           std::ranges::count(rival.parameters(), word.substr(0, word.find('=')),
                              &Parameter::name) == 0;
  });
  return inputs_of(rival, words, settings);
}

/// Random integers are indices, as a rule. Below this they are valid on any axis of the others.
int64_t index_bound(const std::vector<Input>& inputs) {
  int64_t bound = INT64_MAX;
  for (const Input& input : inputs)
    if (input.is_tensor() && is_float(input.value.tensor.dtype))
      for (const int64_t extent : cli::shape_of(input.value.tensor))
        bound = std::clamp<int64_t>(extent, 1, bound);
  return bound == INT64_MAX ? 100 : bound;
}

/// Offsets that part `rows` into equal groups. Random ones would be refused.
Pattern even_offsets(const Input& offsets, int64_t rows) {
  const DType dtype = offsets.value.tensor.dtype;
  const int64_t count = std::max<int64_t>(offsets.value.tensor.shape[0], 1);
  const int64_t first = offsets.name == "ends" ? 1 : 0;
  HostTensor values{dtype, {count}, std::string(count * size_of(dtype), 0)};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t offset = rows * (first + i) / std::max<int64_t>(first + count - 1, 1);
    encode(dtype, static_cast<double>(offset), &values.bytes[i * size_of(dtype)]);
  }
  return {std::make_shared<const HostTensor>(std::move(values))};
}

Pattern pattern_for(const Input& input, const std::vector<Input>& all, int seed) {
  if (input.contents) return {std::make_shared<const HostTensor>(*input.contents)};
  const TensorView& tensor = input.value.tensor;
  if (tensor.rank == 1 && (input.name == "ends" || input.name.ends_with("_starts"))) {
    const auto keys = std::ranges::find(all, "k", &Input::name);
    const Input& rows = input.name == "key_starts" && keys != all.end() ? *keys : all[0];
    return even_offsets(input, rows.value.tensor.shape[0]);
  }
  return Pattern::random(tensor.dtype, index_bound(all), seed);
}

Operand operand_of(const TensorView& tensor, const Pattern& pattern) {
  const int last = tensor.rank - 1;
  if (tensor.rank < 2 || tensor.strides[last] == 1)
    return {cli::shape_of(tensor), pattern.reader()};
  const int64_t rows = tensor.shape[last - 1], columns = tensor.shape[last];
  return {cli::shape_of(tensor), [=, at = pattern.reader()](int64_t index) {
            const int64_t within = index % (rows * columns);
            return at(index - within + within % columns * rows + within / columns);
          }};
}

/// A case's tensors on the device, and the host's knowledge of its inputs.
struct Tensors {
  Tensors(Rig& on, const std::vector<Input>& arguments, const std::vector<TensorView>& results)
      : rig(on) {
    for (const Input& input : arguments)
      if (input.is_tensor()) bytes += cli::bytes_of(input.value.tensor);
    for (const TensorView& result : results) bytes += cli::bytes_of(result);
    copies = Rotation::copies_for(rig, bytes);
    for (const Input& input : arguments) {
      if (!input.is_tensor()) continue;
      const TensorView& tensor = input.value.tensor;
      const Pattern pattern = pattern_for(input, arguments, static_cast<int>(inputs.size()));
      inputs.emplace_back(rig, tensor, copies).fill(pattern);
      problem.tensors.push_back(operand_of(tensor, pattern));
      problem.tensors.back().dtype = tensor.dtype;
    }
    for (const TensorView& result : results) outputs.emplace_back(rig, result, copies).poison();
  }

  /// Everything but the launch itself is done here, outside the timed rounds.
  Contender contender(const Kernel& kernel, std::vector<Input> arguments) const {
    const auto tensors = std::ranges::count_if(arguments, &Input::is_tensor);
    if (tensors != std::ssize(inputs))
      throw Error(cli::signature(kernel) + " does not take the same tensors");
    auto calls = std::make_shared<std::vector<OwnedCall>>();
    for (size_t copy = 0; copy < copies; ++copy) {
      auto next = inputs.begin();
      for (Input& argument : arguments)
        if (argument.is_tensor()) argument.value = (*next++)[copy];
      OwnedCall& call = calls->emplace_back(arguments);
      for (const Rotation& output : outputs)
        call.positional.emplace_back(output[copy]).tensor.fresh = true;
    }
    const size_t size = kernel.workspace_bytes(rig.device(), calls->front());
    const Rotation workspace(rig, {.dtype = u8, .rank = 1, .shape = {static_cast<int64_t>(size)}},
                             1);
    for (OwnedCall& call : *calls) call.workspace = {workspace[0].data, size};
    return [kernel, calls, workspace, stream = Stream(rig.device())](size_t turn) {
      kernel.launch(stream, (*calls)[turn % calls->size()]);
    };
  }

  /// Runs `peer` on the second copy, and compares that with what the first holds.
  void compare_with(const Contender& peer, const std::string& name) const {
    peer(1);
    rig.device().synchronize(nullptr);
    for (const Rotation& output : outputs) check_equal(rig.device(), output[0], output[1], name);
  }

  Rig& rig;
  size_t bytes = 0, copies = 0;
  std::vector<Rotation> inputs, outputs;
  Problem problem;
};

/// Two ways to move `bytes` in all, half read and half written: the driver's copy, and the kernel.
std::vector<Contender> copies_of(Rig& rig, [[maybe_unused]] const cli::Catalog& kernels,
                                 int64_t bytes) {
  const TensorView flat{
      .dtype = f32, .rank = 1, .shape = {std::max<int64_t>(bytes / 32, 1) * 4}, .strides = {1}};
  const Rotation from(rig, flat, Rotation::copies_for(rig, bytes));
  const Rotation to(rig, flat, Rotation::copies_for(rig, bytes));
  from.fill(Pattern::random(f32, 0, 0));
  std::vector<Contender> copies = {[&rig, from, to, size = cli::bytes_of(flat)](size_t turn) {
    rig.copy(to[turn].data, from[turn].data, size);
  }};
#ifdef KILN_HAS_LIBRARY
  copies.emplace_back(
      [copy = kernels.find("library.copy"), from, to, stream = Stream(rig.device())](size_t turn) {
        copy(stream, from[turn], to[turn]);
      });
#endif
  return copies;
}

}  // namespace

Bench::Bench(Device& device, cli::Catalog kernels, Settings settings)
    : kernels_(std::move(kernels)),
      settings_(std::move(settings)),
      rig_(std::make_unique<Rig>(device)) {}

void Bench::compile_ahead(std::span<const Case> cases) const {
  std::atomic<size_t> next = 0;
  const auto compile = [&] {
    for (size_t i = next++; i < cases.size(); i = next++) {
      try {
        const Kernel& kernel = kernels_.find(cases[i][0]);
        kernel.outputs(rig_->device(), OwnedCall(inputs_of(kernel, cases[i], settings_)));
      } catch (const std::exception&) {
        continue;
      }
    }
  };
  std::vector<std::jthread> threads(
      std::min<size_t>(std::thread::hardware_concurrency(), cases.size()));
  for (std::jthread& thread : threads) thread = std::jthread(compile);
}

Measurement Bench::measure(const Case& words) {
  Device& device = rig_->device();
  const Kernel& kernel = kernels_.find(words[0]);
  const std::vector<Input> inputs = inputs_of(kernel, words, settings_);
  const OwnedCall query(inputs);
  Tensors tensors(*rig_, inputs, kernel.outputs(device, query));

  Measurement result;
  const Work work = kernel.work(device, query);
  result.flops = work.flops;
  result.bytes = work.bytes.value_or(tensors.bytes);
  const auto variant = kernel.variant(device.target(), query);
  result.warnings = variant->warnings;
  for (const detail::Resources& used : variant->resources)
    result.registers = std::max(result.registers, used.registers);

  std::vector<Contender> contenders = {tensors.contender(kernel, inputs)};
  contenders[0](0);
  device.synchronize(nullptr);
  tensors.problem.set_numbers(kernel.parameters(), query.named);
  if (const Reference reference = reference_for(kernel.name(), tensors.problem)) {
    for (size_t i = 0; i < tensors.outputs.size(); ++i)
      check_samples(device, tensors.outputs[i][0], static_cast<int>(i), reference);
    result.checked_against.emplace_back("reference");
  }

  const auto race_and_compare = [&](const std::string& name, Contender peer) {
    tensors.compare_with(peer, name);
    contenders.push_back(std::move(peer));
    result.checked_against.push_back(result.baseline = name);
  };
  const auto is_set = [&](const char* name) {
    return tensors.problem.numbers.contains(name) && tensors.problem.numbers[name] != 0;
  };
  const bool is_linear_gelu = kernel.name() == "linear" && is_set("gelu") &&
                              tensors.inputs.size() == 3 && tensors.inputs[0][0].rank == 2 &&
                              tensors.inputs[2][0].rank == 1;
  if (settings_.against) {
    const Kernel& rival = kernels_.find(*settings_.against);
    race_and_compare(rival.name(), tensors.contender(rival, rival_inputs(rival, words, settings_)));
  } else if (device.is_simulator()) {
    result.warnings.emplace_back("this is the simulator's time, which says nothing of a GPU's");
  } else if (is_linear_gelu ||
             (kernel.name().starts_with("matmul") && tensors.inputs.size() == 2 &&
              tensors.outputs.size() == 1 && !is_set("tf32") &&
              Cublas::takes(tensors.inputs[0][0], tensors.inputs[1][0], tensors.outputs[0][0]))) {
    Contender peer;
    try {
      if (!cublas_) cublas_.emplace(*rig_);
      // Choosing an algorithm overwrites the outputs, so the kernel's own is made again.
      peer = is_linear_gelu
                 ? cublas_->linear_gelu(tensors.inputs[0], tensors.inputs[1], tensors.inputs[2],
                                        tensors.outputs[0])
                 : cublas_->matmul(tensors.inputs[0], tensors.inputs[1], tensors.outputs[0]);
      tensors.outputs[0].poison();
      contenders[0](0);
    } catch (const Error& error) {
      result.warnings.push_back(std::string("no baseline: ") + error.what());
    }
    if (peer) race_and_compare("cuBLASLt", peer);
  } else {
    std::ranges::move(copies_of(*rig_, kernels_, result.bytes), std::back_inserter(contenders));
    result.baseline = "copy";
  }

  const std::vector<double> seconds = rig_->race(contenders, settings_.seconds);
  result.seconds = seconds[0];
  if (seconds.size() > 1)
    result.baseline_seconds = *std::min_element(seconds.begin() + 1, seconds.end());
  return result;
}

}  // namespace kiln::bench
