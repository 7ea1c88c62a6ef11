#include "dsl/cuda.h"

#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "dsl/kiln.h"
#include "runtime/bundle.h"
#include "runtime/sim/simulator.h"
#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

Device& device_for(bool on_gpu) {
  if (on_gpu && !has_gpu()) SKIP("no GPU");
  return on_gpu ? gpu() : simulator();
}

Kernel mapping(const std::function<Value(const Value&)>& function, DType result) {
  return jit([=](Tensor x) {
    const Tensor y = output({x.dim(0)}, result);
    launch({.grid = cdiv(x.dim(0), 256), .warps = 2},
           [&] { store(y.tile({256}, {block()}), function(load(x.tile({256}, {block()})))); });
  });
}

std::vector<double> counting(int count, double first, double step) {
  std::vector<double> values(count);
  for (int i = 0; i < count; ++i) values[i] = first + i * step;
  return values;
}

constexpr const char* functions = R"(
__constant__ int weights[2] = {1, 100};
__device__ int steps(long long n, bool heavy) {
  int count = 0;
  for (; n > 1; ++count) n = n % 2 ? 3 * n + 1 : n / 2;
  return count * weights[heavy];
}
__device__ float wave(float x) { return sinf(x); }
template <class T> __device__ T twice(T x) { return x + x; })";

TEST_CASE("a device function with loops and tables is inlined for each element") {
  Device& device = device_for(GENERATE(false, true));
  const Kernel kernel =
      mapping([](const Value& n) { return call_cuda(functions, "steps", i32, {n, n > 290}); }, i32);
  const Array numbers(device, i32, {301}, counting(301, 1, 1));
  const std::vector<int64_t> steps = run(kernel, device, numbers)[0].integers();
  CHECK((steps[0] == 0 && steps[5] == 8 && steps[26] == 111 && steps[299] == 1600));
  CHECK(kernel.known_variants()[0]->ptx.find("call.uni") == std::string::npos);
}

TEST_CASE("functions from two sources share a kernel, and convert as C++ does") {
  Device& device = device_for(GENERATE(false, true));
  const std::string rival = "__device__ float wave(signed char x) { return sinf(x) + x; }";
  const Kernel kernel = mapping(
      [&](const Value& x) {
        const Value doubled = call_cuda(functions, "twice", f32, {cast(x, bf16)});
        return call_cuda(functions, "wave", f32, {doubled * 1024}) +
               call_cuda(rival, "wave", f32, {cast(x, i8)}) +
               call_cuda(functions, "twice", f32, {3});
      },
      f32);
  const std::vector<double> x = counting(77, -100, 2);
  const std::vector<double> y = run(kernel, device, Array(device, f32, {77}, x))[0].doubles();
  for (size_t i = 0; i < x.size(); ++i) {
    CHECK(std::abs(y[i] - (std::sin(2048 * x[i]) + std::sin(x[i]) + x[i] + 6)) < 3e-5);
  }
}

// Without SYNC, it has a race.
constexpr const char* transposing = R"(
template <class T, bool SYNC>
__global__ void turn(const T* x, T* y, int rows, long columns, float scale, double shift) {
  extern __shared__ float tile[];
  const int i = blockIdx.y * 8, j = blockIdx.x * 8, u = threadIdx.x, v = threadIdx.y;
  if (i + v < rows && j + u < columns) tile[8 * v + u] = x[(i + v) * columns + j + u];
  if (SYNC) __syncthreads();
  if (j + v < columns && i + u < rows) y[(j + v) * rows + i + u] = tile[8 * u + v] * scale + shift;
})";

Kernel turning(const std::string& name = "turn<float, true>") {
  return jit([=](Tensor x, Scalar<f32> scale) {
    const Value rows = x.dim(0), columns = x.dim(1);
    const Tensor turned = workspace({2, columns, rows}, f32)[1], y = output({columns, rows}, f32);
    launch_cuda(transposing, name,
                {.grid = {cdiv(columns, 8), cdiv(rows, 8)}, .block = {8, 8}, .shared_bytes = 256},
                {x, turned, rows, columns, scale, 0.5});
    launch({}, [&] { store(y.tile({32, 32}, {0, 0}), -load(turned.tile({32, 32}, {0, 0}))); });
  });
}

TEST_CASE("a CUDA kernel runs beside Kiln's own, also from a bundle") {
  Device& device = device_for(GENERATE(false, true));
  const Array x(device, f32, {11, 19}, counting(11 * 19, 0, 1));
  std::vector<double> expected;
  for (int j = 0; j < 19; ++j) {
    for (int i = 0; i < 11; ++i) expected.push_back(-(3 * (19 * i + j) + 0.5));
  }
  BundleWriter writer;
  writer.add(turning(), device.target(), call_with(row_major(nullptr, f32, {3, 5}), 1.0));
  for (const Kernel& kernel : {turning(), parse_bundle(writer.bytes())["kernel"]}) {
    CHECK(run(kernel, device, x, 3.0)[0].doubles() == expected);
  }
}

TEST_CASE("a kernel of CUDA alone writes what it does not point at as const") {
  Device& device = device_for(GENERATE(false, true));
  const Kernel kernel = jit([](Tensor x, Tensor y) {
    launch_cuda("extern \"C\" __global__ void add(const int* x, int* y) { y[threadIdx.x] += *x; }",
                "add", {.block = {2}}, {x, y});
  });
  const Array x(device, i32, {1}, {5}), y(device, i32, {2}, {1, 2});
  TensorView fixed_x = x, fixed_y = y;
  fixed_x.read_only = fixed_y.read_only = true;
  kernel(device, fixed_x, y);
  CHECK(y.integers() == std::vector<int64_t>{6, 7});
  CHECK(error_of([&] { kernel(device, x, fixed_y); }).find("read-only") != std::string::npos);
}

TEST_CASE("a mistake in CUDA C++, or in its use, is named at its line") {
  const Array x(simulator(), f32, {16, 16}, counting(256, 0, 1));
  const auto says = [](const std::string& text, const std::function<void()>& action) {
    const std::string error = error_of(action);
    INFO(error);
    CHECK(error.find(text) != std::string::npos);
    return error;
  };
  const auto turn = [&](const std::string& name, const Array& input) {
    return [=] { run(turning(name), simulator(), input, 1.0); };
  };
  CHECK(says("source.cu:", turn("turn<float, false>", x)).find("source.cu:8") != std::string::npos);
  CHECK(says("\"missing\" is undefined", turn("missing", x)).find("cuda_test.cpp:") !=
        std::string::npos);
  says("is a tensor of f32, but its parameter points at int", turn("turn<int, true>", x));
  says("must be dense and row-major", turn("turn<float, true>", x.strided({8, 8}, {16, 1})));

  const auto launching = [&](const std::string& source, const std::vector<CudaArgument>& passed) {
    return [=] { jit([=] { launch_cuda(source, "k", {}, passed); })(simulator()); };
  };
  says("source.cu(2): error", launching("__global__ void k() {\n  nothing();\n}", {}));
  says("takes 1 arguments, not 0", launching("__global__ void k(int) {}", {}));
  says("is a number, but its parameter is not", launching("__global__ void k(int*) {}", {1}));
  says("does not fit in short", launching("__global__ void k(short) {}", {40000}));
  says("only the toolkit's headers", launching("#include \"own.h\"", {}));
}

}  // namespace
}  // namespace kiln::test
