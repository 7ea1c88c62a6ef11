#include <filesystem>
#include <iostream>

#include "runtime/internal/host_compiler.h"
#include "runtime/internal/text.h"
#include "tools/kiln/commands.h"
#include "tools/kiln/files.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;
using detail::concat;

constexpr const char* kernel = R"(#include <kiln/kiln.h>

using namespace kiln;

// Gives a * x + y. Each block takes one tile, and the compiler handles the ragged end.
Tensor axpy_body(Tensor x, Tensor y, Scalar<f32> a) {
  require(x.dim(0) == y.dim(0), "x and y differ in length");
  Tensor z = output({x.dim(0)}, x.dtype());
  launch({.grid = cdiv(x.dim(0), 1024)}, [&] {
    const auto own = [](const Tensor& t) { return t.tile({1024}, {block()}); };
    store(own(z), cast(a * load(own(x)) + load(own(y)), z.dtype()));
  });
  return z;
}

extern const Kernel axpy = define("axpy", axpy_body, {"x", "y", {"a", 1.0}});
)";

constexpr const char* test = R"(#include <kiln/runtime/array.h>
#include <kiln/runtime/error.h>
#include <kiln/runtime/sim/simulator.h>

#include <cstdio>
#include <numeric>

using namespace kiln;

extern const Kernel axpy;

// With no GPU the simulator runs the kernel, and also reports races and stray accesses.
int main() try {
  Device& device = has_gpu() ? gpu() : simulator();
  std::vector<float> values(3001);
  std::iota(values.begin(), values.end(), 0.0F);
  const Array x(device, f32, {std::ssize(values)}, values);
  const std::vector<float> result = run(axpy, device, x, x, Named{"a", 2.0})[0].floats();
  for (size_t i = 0; i < values.size(); ++i) {
    if (result[i] == 3 * values[i]) continue;
    std::printf("element %zu is %g, not %g\n", i, result[i], 3 * values[i]);
    return 1;
  }
  std::printf("passed on %s\n", device.name().c_str());
} catch (const Error& error) {
  std::puts(error.what());
  return 1;
}
)";

constexpr const char* readme =
    R"(`kernel.cpp` has a kernel, and `test.cpp` checks it. `compile_flags.txt` is for clangd.

```console
$ cmake -B build && cmake --build build && ctest --test-dir build --output-on-failure
$ kiln compile axpy 'f32[4096]' 'f32[4096]' --load kernel.cpp   # prints its PTX
```

In Python, `kiln.load("kernel.cpp").axpy(x, y, a=2)` calls it on NumPy's or PyTorch's arrays.
)";

std::string cmake_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text)
    quoted += concat(c == '"' || c == '\\' || c == '$' ? "\\" : "", std::string(1, c));
  return quoted + '"';
}

std::string cmake_lists() {
  return concat(R"(cmake_minimum_required(VERSION 3.22)
project(Kernels CXX)

find_package(Kiln )" KILN_ABI_STRING " REQUIRED COMPONENTS kiln sim\n  HINTS ",
                cmake_string(detail::library_folder() + "/cmake/Kiln"), R"()

add_executable(kernel-test kernel.cpp test.cpp)
target_link_libraries(kernel-test PRIVATE Kiln::kiln Kiln::sim)

enable_testing()
add_test(NAME kernel COMMAND kernel-test)
)");
}

int make_project(const CommandLine& line) {
  if (line.words().size() != 1) throw Error("new takes one word: the folder to make");
  const fs::path folder = line.words()[0];
  const std::vector<FileContents> files = {
      {folder / "kernel.cpp", kernel},
      {folder / "test.cpp", test},
      {folder / "CMakeLists.txt", cmake_lists()},
      {folder / "compile_flags.txt",
       concat("-xc++\n-std=c++20\n-I", detail::header_folder(), "\n")},
      {folder / "README.md", readme}};
  std::error_code problem;
  fs::create_directories(folder, problem);
  if (problem) detail::refuse("cannot make ", folder.native(), ": ", problem.message());
  for (const FileContents& file : files)
    if (fs::exists(fs::symlink_status(file.path))) detail::refuse(file.path, " exists already");
  write_files(files);
  std::cout << "made a project; " << files.back().path << " says how to test it\n";
  return 0;
}

}  // namespace

Command new_command() {
  return {"new",
          "FOLDER",
          "Make a small project: a kernel, its test, and the flags that clangd needs.\n"
          "It replaces no file.",
          {},
          make_project};
}

}  // namespace kiln::cli
