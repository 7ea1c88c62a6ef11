#include "kiln/tools/kiln/bench/cases.h"

#include <iterator>
#include <sstream>

namespace kiln::bench {
namespace {

/// A kernel that is bound by memory. In `inputs`, T is the dtype, M the rows and N their length.
struct RowKernel {
  std::string_view name;
  std::string_view inputs;
  int passes;  ///< How many M by N tensors it reads or writes.
};

constexpr RowKernel row_kernels[] = {
    {"add", "T[M,N] T[M,N]", 3},
    {"softmax", "T[M,N]", 2},
};

constexpr int64_t row_lengths[] = {1024, 8192, 50257, 131072, 7, 128, 1'000'000};
constexpr int64_t bytes_moved = int64_t{1} << 30;

struct Product {
  int m, n, k;
};

constexpr Product products[] = {
    {4096, 4096, 4096}, {8192, 8192, 8192},  {1024, 1024, 1024},  {2048, 2048, 2048},
    {8192, 8192, 512},  {4096, 14336, 4096}, {4096, 4096, 14336}, {128, 8192, 8192},
    {16, 14336, 4096},  {5000, 3000, 4104},  {4096, 50257, 768},
};

std::string spelled(std::string_view inputs, const std::string& dtype, int64_t m, int64_t n) {
  std::string text;
  for (const char c : inputs)
    text += c == 'T'   ? dtype
            : c == 'M' ? std::to_string(m)
            : c == 'N' ? std::to_string(n)
                       : std::string(1, c);
  return text;
}

}  // namespace

std::vector<Case> standard_cases(const std::string& kernel) {
  std::vector<Case> cases;
  if (kernel == "matmul" || kernel == "matmul_plain")
    for (const auto [m, n, k] : products)
      cases.push_back({kernel, spelled("T[M,N]", "bf16", m, k), spelled("T[M,N]", "bf16", k, n)});
  for (const auto& [name, inputs, passes] : row_kernels) {
    if (name != kernel) continue;
    for (const auto& [dtype, width] : {std::pair("bf16", 2), std::pair("f32", 4)}) {
      for (const int64_t length : row_lengths) {
        const int64_t rows = bytes_moved / (passes * width * length);
        cases.push_back(split_words(kernel + " " + spelled(inputs, dtype, rows, length)));
      }
    }
  }
  return cases;
}

Case split_words(const std::string& line) {
  std::istringstream words(line);
  return {std::istream_iterator<std::string>(words), std::istream_iterator<std::string>()};
}

}  // namespace kiln::bench
