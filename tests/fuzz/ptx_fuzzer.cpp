#include <cstring>
#include <random>
#include <string_view>

#include "runtime/error.h"
#include "runtime/sim/simulator.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// Most changes of bytes only break the syntax. So three in four change a word or drop a statement.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  constexpr const char* numbers[] = {"0",     "1",          "2",          "3",   "4",   "8",
                                     "16",    "33",         "64",         "128", "256", "4096",
                                     "65536", "2147483647", "4294967295", "-1",  "-16"};
  std::minstd_rand random(seed);
  std::string text(reinterpret_cast<char*>(data), size);
  const int choice = random() % 4;
  if (choice == 0 || size == 0) return LLVMFuzzerMutate(data, size, most);
  const auto pick = [&](const char* separators) {
    const size_t begin = text.find_last_of(separators, random() % size) + 1;
    return std::pair(begin, text.find_first_of(separators, begin) - begin);
  };
  constexpr const char* between_words = " \n.,;[]{}()+";
  const auto [begin, length] = pick(choice == 1 ? ";" : between_words);
  const auto [other, other_length] = pick(between_words);
  text.replace(begin, length,
               choice == 1   ? ""
               : choice == 2 ? numbers[random() % std::size(numbers)]
                             : text.substr(other, other_length));
  return text.copy(reinterpret_cast<char*>(data), most);
}

// Any text is refused, or loads and runs to an end or a finding. Every parameter gets one buffer.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace kiln;
  constexpr size_t buffer_bytes = 4096, most_parameter_bytes = 32768;
  const std::string_view ptx(reinterpret_cast<const char*>(data), size);
  try {
    const detail::EntrySignature signature = detail::signature_of(ptx, "k");
    const auto device = make_simulator({.target = std::string(signature.target),
                                        .strict = size % 2 == 0,
                                        .step_limit = 2000,
                                        .threads = 1,
                                        .print = [](std::string_view) {},
                                        .count = [](std::string_view, auto) {}});
    void* buffer = device->allocate(buffer_bytes);
    device->fill(buffer, 0, buffer_bytes, nullptr);
    alignas(64) static char pointer[most_parameter_bytes], map[most_parameter_bytes];
    std::memcpy(pointer, static_cast<void*>(&buffer), sizeof buffer);
    make_simulator()->encode_tensor_map({f32, 2, buffer, {32, 32}, {128}, {32, 8}, 128}, map);
    std::vector<void*> arguments;
    for (const auto& parameter : signature.parameters)
      arguments.push_back(parameter.bytes > sizeof buffer ? map : pointer);
    const uint32_t blocks = signature.target.starts_with("sm_1") || size % 3 == 0 ? 2 : 1;
    device->launch(device->load(ptx, {}, "k", 0),
                   {.grid = {blocks, 1, 1},
                    .block = {128, 1, 1},
                    .cluster = {blocks, 1, 1},
                    .shared_bytes = 8192},
                   arguments.data(), nullptr);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
