#include <iostream>
#include <map>

#include "runtime/array.h"
#include "runtime/error.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/environment.h"
#include "tools/kiln/files.h"
#include "tools/kiln/inputs.h"
#include "tools/kiln/safetensors.h"
#include "tools/kiln/unwritten.h"

namespace kiln::cli {
namespace {

std::vector<FileContents> format_outputs(const std::vector<Array>& outputs,
                                         const std::vector<std::string>& paths) {
  std::vector<FileContents> files;
  std::map<std::string, NamedTensors> collections;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::vector<std::byte> bytes = outputs[i].bytes();
    HostTensor tensor{outputs[i].dtype(), outputs[i].shape(),
                      std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size())};
    if (const auto place = TensorInFile::from(paths[i])) {
      const std::string unnamed = outputs.size() == 1 ? "output" : "output" + std::to_string(i);
      collections[place->path].emplace_back(place->name.value_or(unnamed), std::move(tensor));
    } else {
      files.push_back({paths[i], format_npy(tensor)});
    }
  }
  for (auto& [path, tensors] : collections) {
    check_nothing_is_lost(path, tensors);
    files.push_back({path, format_safetensors(std::move(tensors))});
  }
  return files;
}

int run_kernel(const CommandLine& line) {
  if (line.words().empty()) throw Error("run needs a kernel's name; `kiln list` shows them");
  const Catalog kernels(line);
  const Kernel kernel = configured(kernels.find(line.words()[0]), line);
  std::vector<Input> inputs =
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line));
  const std::vector<std::string> paths = line.values("-o");
  if (paths.empty()) throw Error("run needs -o, with a file for each output");

  for (const Input& input : inputs)
    if (input.is_tensor() && !input.contents)
      throw Error("run needs a .npy file for " + std::string(input.name) + ", not a description");
  const std::shared_ptr<Device> device = open_device(line);
  const std::vector<Array> arrays = upload_files(inputs, *device);

  const OwnedCall call(inputs);
  if (const size_t count = kernel.outputs(*device, call).size(); count != paths.size())
    throw Error(kernel.name() + " has " + std::to_string(count) +
                (count == 1 ? " output" : " outputs") + ", but -o names " +
                std::to_string(paths.size()));
  write_files(format_outputs(device->is_simulator()
                                 ? run_call(kernel, *device, call)
                                 : run_and_check_written(kernel, *device, inputs),
                             paths));
  // This comes last, so that a failure's cause is the first line on standard error.
  if (device->is_simulator() && !line.has("--device"))
    std::cerr << "note: ran on the simulator, as no " << device->target() << " GPU is present\n";
  return 0;
}

}  // namespace

Command run_command() {
  return {"run", "KERNEL IN.npy... [KEY=VALUE...] -o OUT.npy...",
          "Run a kernel on .npy or safetensors files.\n"
          "FILE.safetensors:NAME is one tensor of a file; several outputs may share such a file.\n"
          "  --config NAME=N   fix a tunable of the kernel\n"
          "  --load FILE       take kernels from a .cpp, a shared library or a bundle\n"
          "  --device gpu|sim  by default the GPU, if there is one\n"
          "  --target sm_90a   sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_103a or sm_120a\n"
          "  --sms N           how many SMs the simulator has (4)\n"
          "  --max-cluster N   the most blocks in its clusters (the target's)\n"
          "  --dtype bf16      convert floating inputs; results that .npy cannot hold are float32",
          with_common_options({{"--config"}, {"-o", Option::Takes::several}}), run_kernel};
}

}  // namespace kiln::cli
