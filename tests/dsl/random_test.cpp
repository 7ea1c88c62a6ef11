#include <cstdlib>
#include <numeric>

#include "tests/dsl/random_program.h"
#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

uint64_t setting(const char* name, uint64_t fallback) {
  const char* text = std::getenv(name);
  return text ? std::strtoull(text, nullptr, 10) : fallback;
}

/// The tensor's whole allocation.
HostTile memory_of(const HostTile& tensor, const Placement& place) {
  HostTile memory{tensor.dtype, {place.span}, Numbers(place.span, 1)};
  for_each_index(tensor.shape, [&](const Index& i) {
    memory.values.at(std::inner_product(i.begin(), i.end(), place.strides.begin(), place.offset)) =
        tensor.at(i);
  });
  return memory;
}

Kernel kernel_for(const RandomProgram& program) {
  const int count = static_cast<int>(program.tensors.size());
  std::vector<Parameter> parameters(count);
  for (const HostTile& scalar : program.scalars)
    parameters.push_back({.kind = Parameter::Kind::scalar, .dtype = scalar.dtype});
  return detail::make_kernel("test", parameters, {}, [&program, count] {
    Tensors tensors;
    Values scalars;
    for (int i = 0; i < count; ++i) tensors.push_back(*detail::tensor_parameter(i));
    for (int i = 0; i < std::ssize(program.scalars); ++i)
      scalars.push_back(detail::scalar_parameter(count + i));
    program.trace(tensors, scalars);
  });
}

/// Empty if the device leaves every allocation as the host does.
std::string fault_of(const RandomProgram& program, Device& device) try {
  std::vector<Array> memories, views;
  for (size_t i = 0; i < program.tensors.size(); ++i) {
    const Placement& place = program.placements[i];
    memories.push_back(upload(device, memory_of(program.tensors[i], place)));
    views.push_back(memories[i].strided(program.tensors[i].shape, place.strides, place.offset));
  }
  std::vector<Argument> arguments(views.begin(), views.end());
  for (const HostTile& scalar : program.scalars)
    arguments.emplace_back(static_cast<int64_t>(scalar.values[0]));
  kernel_for(program).launch(device, {arguments});
  const std::vector<HostTile> expected = program.run();
  for (size_t i = 0; i < expected.size(); ++i) {
    // Any tolerance lets the zeros' signs differ.
    const std::string fault = difference(
        download(memories[i]).values, memory_of(expected[i], program.placements[i]).values, 1e-30);
    if (!fault.empty()) return "tensor " + std::to_string(i) + ": " + fault;
  }
  return "";
} catch (const Error& error) {
  // A divisor such as x - x is zero while tracing, and is refused as an author's mistake.
  return std::string_view(error.what()).ends_with("integer division by zero") ? "" : error.what();
}

}  // namespace

// KILN_FIRST_SEED and KILN_PROGRAMS choose other programs, or more.
TEST_CASE("random tile programs agree with the host") {
  const uint64_t first = setting("KILN_FIRST_SEED", 0), count = setting("KILN_PROGRAMS", 200);
  std::vector<uint64_t> seeds{2794,  25384, 25993,
                              26384, 26503, 31396};  // Each found a fault of its own.
  for (uint64_t seed = first; seed < first + count; ++seed) seeds.push_back(seed);
  for (const uint64_t seed : seeds) {
    const RandomProgram program(seed);
    // Every other program also checks what the compiler has proved of its windows.
    setenv("KILN_CHECK_FACTS", seed % 2 == 1 ? "1" : "", 1);
    INFO("seed " << seed << ", " << program.warps << " warps of " << program.target << "\n"
                 << program.text);
    CHECK(fault_of(program, simulator_for(program.target)) == std::string());
    if (has_gpu() && gpu().target() == program.target)
      CHECK(fault_of(program, gpu()) == std::string());
  }
  unsetenv("KILN_CHECK_FACTS");
}

}  // namespace kiln::test
