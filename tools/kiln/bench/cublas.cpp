#include "tools/kiln/bench/cublas.h"

#include <algorithm>

namespace kiln::bench {
namespace {

// The numbers of cublasLt.h, which is not needed to build.
constexpr int compute_32f = 68, compute_64f = 70;
constexpr int transpose_first = 3, transpose_second = 4;
constexpr int epilogue = 7, bias_pointer = 8;
constexpr uint32_t bias_and_gelu = 36;
constexpr int max_workspace_bytes = 1;

constexpr size_t workspace_bytes = size_t{128} << 20;
constexpr int most_candidates = 16;

int cuda_type(DType dtype) {
  switch (dtype) {
    case f32: return 0;
    case f64: return 1;
    case f16: return 2;
    case bf16: return 14;
    default: return -1;
  }
}

bool is_row_major(const TensorView& matrix) {
  return matrix.strides[1] == 1 && matrix.strides[0] == matrix.shape[1];
}

std::string explain_status(void* library, int status) {
  void* describe = dlsym(library, "cublasLtGetStatusString");
  return describe ? reinterpret_cast<const char* (*)(int)>(describe)(status)
                  : "status " + std::to_string(status);
}

}  // namespace

/// cublasLtMatmulHeuristicResult_t.
struct Cublas::Candidate {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

/// cuBLAS is column-major, where a row-major matrix reads as its transpose. So it is asked for
/// c' = b' a', and an operand that is stored column-major is marked as transposed.
struct Cublas::Product {
  Product(const LibraryHandle& lt, const TensorView& a, const TensorView& b, const TensorView& c)
      : operation(make(lt, "cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy",
                       c.dtype == f64 ? compute_64f : compute_32f,
                       cuda_type(c.dtype == f64 ? f64 : f32))),
        first(layout(lt, b)),
        second(layout(lt, a)),
        result(layout(lt, c)) {
    for (const auto& [attribute, matrix] :
         {std::pair(transpose_first, &b), std::pair(transpose_second, &a)}) {
      const int32_t transposed = !is_row_major(*matrix);
      lt.call("cublasLtMatmulDescSetAttribute", operation.get(), attribute, &transposed,
              sizeof transposed);
    }
  }

  template <class... Arguments>
  static std::shared_ptr<void> make(const LibraryHandle& lt, const char* create,
                                    const char* destroy, Arguments... arguments) {
    void* object = nullptr;
    lt.call(create, &object, arguments...);
    return {object, [&lt, destroy](void* made) { lt.status_of(destroy, made); }};
  }

  static std::shared_ptr<void> layout(const LibraryHandle& lt, const TensorView& matrix) {
    const int inner = is_row_major(matrix) ? 1 : 0;
    const int64_t rows = matrix.shape[inner], columns = matrix.shape[1 - inner];
    return make(lt, "cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy",
                cuda_type(matrix.dtype), rows, columns, /*leading dimension*/ rows);
  }

  std::shared_ptr<void> operation, first, second, result;
};

Cublas::Cublas(Rig& rig)
    : rig_(rig),
      library_({"libcublasLt.so.13", "libcublasLt.so.12", "/usr/local/cuda/lib64/libcublasLt.so"},
               explain_status),
      workspace_(rig, {.dtype = u8, .rank = 1, .shape = {workspace_bytes}}, 1) {
  library_.call("cublasLtCreate", &handle_);
}

bool Cublas::takes(const TensorView& a, const TensorView& b, const TensorView& c) {
  return a.rank == 2 && b.rank == 2 && c.rank == 2 && a.shape[1] == b.shape[0] &&
         c.shape[0] == a.shape[0] && c.shape[1] == b.shape[1] && a.shape[0] > 0 && a.shape[1] > 0 &&
         b.shape[1] > 0 && cuda_type(a.dtype) >= 0 && b.dtype == a.dtype &&
         (c.dtype == a.dtype || (c.dtype == f32 && a.dtype != f64));
}

Contender Cublas::contender(const std::shared_ptr<const Product>& product,
                            const Candidate& candidate, const Rotation& a, const Rotation& b,
                            const Rotation& c) const {
  return [this, product, candidate, &a, &b, &c](size_t turn) {
    static constexpr float single[] = {1, 0};
    static constexpr double wide[] = {1, 0};
    const TensorView result = c[turn];
    const void* alpha = result.dtype == f64 ? static_cast<const void*>(&wide[0]) : &single[0];
    const void* beta = result.dtype == f64 ? static_cast<const void*>(&wide[1]) : &single[1];
    library_.call("cublasLtMatmul", handle_, product->operation.get(), alpha, b[turn].data,
                  product->first.get(), a[turn].data, product->second.get(), beta, result.data,
                  product->result.get(), result.data, product->result.get(),
                  &candidate.algorithm[0], workspace_[0].data, workspace_bytes,
                  static_cast<void*>(nullptr));
  };
}

Contender Cublas::matmul(const Rotation& a, const Rotation& b, const Rotation& c) {
  std::string key;
  for (const Rotation* matrix : {&a, &b, &c})
    key += describe((*matrix)[0]) + (is_row_major((*matrix)[0]) ? "" : "T");
  return fastest(std::make_shared<const Product>(library_, a[0], b[0], c[0]), key, a, b, c);
}

Contender Cublas::linear_gelu(const Rotation& x, const Rotation& weight, const Rotation& bias,
                              const Rotation& y) {
  TensorView transposed = weight[0];
  std::swap(transposed.shape[0], transposed.shape[1]);
  std::swap(transposed.strides[0], transposed.strides[1]);
  const auto product = std::make_shared<const Product>(library_, x[0], transposed, y[0]);
  void* const address = bias[0].data;
  library_.call("cublasLtMatmulDescSetAttribute", product->operation.get(), epilogue,
                &bias_and_gelu, sizeof bias_and_gelu);
  library_.call("cublasLtMatmulDescSetAttribute", product->operation.get(), bias_pointer, &address,
                sizeof address);
  return fastest(product, "gelu " + describe(x[0]) + describe(y[0]), x, weight, y);
}

Contender Cublas::fastest(const std::shared_ptr<const Product>& product, const std::string& key,
                          const Rotation& a, const Rotation& b, const Rotation& c) {
  static_assert(sizeof(Candidate) == 96);
  const std::shared_ptr<void> preference =
      Product::make(library_, "cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy");
  library_.call("cublasLtMatmulPreferenceSetAttribute", preference.get(), max_workspace_bytes,
                &workspace_bytes, sizeof workspace_bytes);
  Candidate candidates[most_candidates] = {};
  int count = 0;
  library_.call("cublasLtMatmulAlgoGetHeuristic", handle_, product->operation.get(),
                product->first.get(), product->second.get(), product->result.get(),
                product->result.get(), preference.get(), most_candidates, &candidates[0], &count);

  if (!fastest_.contains(key)) {
    std::vector<size_t> usable;
    std::vector<Contender> contenders;
    std::string cause = "its heuristic has no candidate";
    for (int i = 0; i < count; ++i) {
      if (candidates[i].status != 0) continue;
      try {
        Contender run = contender(product, candidates[i], a, b, c);
        run(0);
        contenders.push_back(std::move(run));
        usable.push_back(i);
      } catch (const Error& error) {
        cause = error.what();
      }
    }
    if (usable.empty()) throw Error("cuBLASLt: " + cause, Error::Kind::failure);
    const std::vector<double> seconds = rig_.race(contenders, 0);
    fastest_[key] = usable[std::ranges::min_element(seconds) - seconds.begin()];
  }
  return contender(product, candidates[fastest_[key]], a, b, c);
}

}  // namespace kiln::bench
