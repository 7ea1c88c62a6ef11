#include "tools/kiln/bench/cases.h"

#include <iterator>
#include <sstream>

namespace kiln::bench {
namespace {

/// A kernel that is bound by memory. In `inputs`, T is the dtype and O the other one; there are M
/// rows of length N.
struct RowKernel {
  std::string_view name;
  std::string_view inputs;
  int passes;  ///< How many M by N tensors it reads or writes.
};

constexpr RowKernel row_kernels[] = {
    {"add", "T[M,N] T[M,N]", 3},
    {"argmax", "T[M,N]", 1},
    {"cast", "T[M,N] to=O", 2},
    {"cross_entropy", "T[M,N] i64[M]", 1},
    {"cross_entropy_backward", "T[] T[M,N] i64[M]", 2},
    {"cumsum", "T[M,N]", 2},
    {"dropout", "T[M,N]", 2},
    {"gelu", "T[M,N]", 2},
    {"layer_norm", "T[M,N] T[N] T[N]", 2},
    {"layer_norm_backward", "T[M,N] T[M,N] T[N]", 3},
    {"max", "T[M,N]", 1},
    {"rms_norm", "T[M,N] T[N]", 2},
    {"rms_norm_backward", "T[M,N] T[M,N] T[N]", 3},
    {"softmax", "T[M,N]", 2},
    {"softmax_backward", "T[M,N] T[M,N]", 3},
    {"sum", "T[M,N]", 1},
    {"swiglu", "T[M,N] T[M,N]", 3},
    {"transpose", "T[M,N]", 2},
};

constexpr const char* other_cases[] = {
    "add bf16[32768,8192] bf16[8192]",
    "avg_pool2d bf16[512,64,112,112]",
    "embedding i64[65536] bf16[128256,4096]",
    "gemv bf16[28672,8192] bf16[8192]",
    "group_norm bf16[64,320,64,64] bf16[320] bf16[320] groups=32",
    "linear bf16[4096,4096] bf16[14336,4096] bias=bf16[14336] gelu=true",
    "linear bf16[8192,1024] bf16[4096,1024] bias=bf16[4096] gelu=true",
    "linear bf16[8192,8192] bf16[8192,8192] bias=bf16[8192] gelu=true",
    "max_pool2d bf16[512,64,112,112] kernel_size=3 stride=2 padding=1",
    "rope bf16[16,32,4096,128] f32[4096,64] f32[4096,64]",
    "sum bf16[65536,8192] axis=0",
    "sum f32[268435456]",
    "top_k bf16[4096,50257] k=8",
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
  for (const char c : inputs) {
    switch (c) {
      case 'T': text += dtype; break;
      case 'O': text += dtype == "f32" ? "bf16" : "f32"; break;
      case 'M': text += std::to_string(m); break;
      case 'N': text += std::to_string(n); break;
      default: text += c;
    }
  }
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
  if (kernel == "attention" || kernel == "attention_plain") {
    for (const int size : {64, 128, 256}) {
      for (const int length : {1024, 4096, 16384}) {
        const std::string x = "bf16[" + std::to_string(16384 / length) + "," +
                              std::to_string(2048 / size) + spelled(",M,N]", "", length, size);
        for (const char* causal : {"causal=false", "causal=true"})
          cases.push_back({kernel, x, x, x, causal});
      }
    }
  }
  for (const char* line : other_cases)
    if (split_words(line)[0] == kernel) cases.push_back(split_words(line));
  return cases;
}

Case split_words(const std::string& line) {
  std::istringstream words(line);
  return {std::istream_iterator<std::string>(words), std::istream_iterator<std::string>()};
}

}  // namespace kiln::bench
