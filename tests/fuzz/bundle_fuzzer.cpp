// Reads any bytes as a bundle, and calls whatever kernels come of them.
#include <algorithm>

#include "runtime/internal/wire.h"
#include "tests/runtime/support.h"

namespace {

using namespace kiln;

/// Arguments made to fit a variant's signature, so that the call reaches its plan.
void call(const Kernel& kernel, const detail::Variant& variant) {
  std::vector<Named> named;
  for (size_t i = 0; i < kernel.parameters().size(); ++i) {
    const detail::ArgumentType& type = variant.plan.signature[i];
    named.push_back({kernel.parameters()[i].name, type.constant});
    if (type.kind == Argument::Kind::tensor) {
      named.back().value =
          test::view_at((i + 1) << 40, type.dtype, std::vector<int64_t>(type.rank, 16));
    }
  }
  test::IdleDevice device;
  std::vector<Argument> outputs;
  for (TensorView output : kernel.outputs(device, {{}, named})) {
    output.data = reinterpret_cast<void*>((outputs.size() + 100) << 40);
    outputs.emplace_back(output);
  }
  kernel.work(device, {outputs, named});
  kernel.launch(device, {outputs, named});
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  test::error_of([&] { parse_bundle(bytes); });
  test::error_of([&] {
    // With the checksum put right, as no mutation could do.
    const std::string_view payload = bytes.substr(std::min(size, detail::envelope_bytes));
    const uint32_t version = size > 8 ? data[8] : detail::format_version;
    const std::string sealed = detail::seal(detail::bundle_magic, payload, version);
    const Module module = parse_bundle(sealed);
    for (const detail::BundledKernel& kernel :
         detail::parse_kernels(detail::unseal(detail::bundle_magic, sealed))) {
      for (const auto& variant : kernel.variants) {
        test::error_of([&] { call(module[kernel.name], *variant); });
      }
    }
  });
  return 0;
}
