#include <iostream>
#include <utility>

#include "kiln/runtime/array.h"
#include "kiln/runtime/error.h"
#include "kiln/tools/kiln/commands.h"
#include "kiln/tools/kiln/environment.h"
#include "kiln/tools/kiln/files.h"
#include "kiln/tools/kiln/inputs.h"

namespace kiln::cli {
namespace {

int run_kernel(const CommandLine& line) {
  if (line.words().empty()) throw Error("run needs a kernel's name; `kiln list` shows them");
  const std::vector<Kernel> kernels = available_kernels(line);
  const Kernel& kernel = find_kernel(kernels, line.words()[0]);
  std::vector<Input> inputs =
      parse_inputs(kernel, std::span(line.words()).subspan(1), chosen_dtype(line));
  const std::vector<std::string> paths = line.values("-o");
  if (paths.empty()) throw Error("run needs -o, with a file for each output");

  const std::shared_ptr<Device> device = open_device(line);
  std::vector<Array> arrays;
  for (Input& input : inputs) {
    if (!input.is_tensor()) continue;
    if (!input.contents)
      throw Error("run needs a .npy file for " + std::string(input.name) + ", not a description");
    const HostTensor host = *std::exchange(input.contents, std::nullopt);
    arrays.push_back(
        Array::from_bytes(*device, host.dtype, host.shape, std::as_bytes(std::span(host.bytes))));
    input.value = arrays.back();
  }

  const OwnedCall call(inputs);
  if (const size_t count = kernel.outputs(*device, call).size(); count != paths.size())
    throw Error(kernel.name() + " has " + std::to_string(count) +
                (count == 1 ? " output" : " outputs") + ", but -o names " +
                std::to_string(paths.size()));
  std::vector<FileContents> files;
  for (const Array& output : run_call(kernel, *device, call)) {
    const std::vector<std::byte> bytes = output.bytes();
    const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    files.push_back({paths[files.size()], format_npy({output.dtype(), output.shape(), text})});
  }
  write_files(files);
  // This comes last, so that a failure's cause is the first line on standard error.
  if (device->is_simulator() && !line.has("--device"))
    std::cerr << "note: ran on the simulator, as no " << device->target() << " GPU is present\n";
  return 0;
}

}  // namespace

Command run_command() {
  return {"run", "KERNEL IN.npy... [KEY=VALUE...] -o OUT.npy...",
          "Run a kernel on .npy files.\n"
          "  --load FILE       take kernels from a .cpp, a shared library or a bundle\n"
          "  --device gpu|sim  by default the GPU, if there is one\n"
          "  --target sm_90a   sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_103a or sm_120a\n"
          "  --sms N           how many SMs the simulator has (4)\n"
          "  --dtype bf16      convert floating inputs; results that .npy cannot hold are float32",
          with_common_options({{"-o", Option::Takes::several}}), run_kernel};
}

}  // namespace kiln::cli
