#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <limits>

#include "runtime/kernel.h"

namespace kiln::test {

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();

/// How a tensor lies in memory.
enum class Storage {
  dense,
  odd,         ///< One element off alignment, with an odd gap after each row.
  transposed,  ///< Column-major.
  reversed,    ///< Every stride is negative, and the last is -2.
};

struct Data {
  DType dtype = f32;
  std::vector<int64_t> shape;
  std::vector<double> values;  ///< Row-major.
  Storage storage = Storage::dense;

  Data stored(Storage how) const { return {dtype, shape, values, how}; }
  /// With `value` at each of the row-major `indices`.
  Data with(double value, std::initializer_list<int64_t> indices) const;
};

/// Each call gives other numbers, which depend only on the calls before it in its test.
Data normal(DType dtype, const std::vector<int64_t>& shape, double mean = 0, double deviation = 1);
Data integers(DType dtype, const std::vector<int64_t>& shape, int64_t lowest, int64_t highest);

struct Trial {
  std::string kernel;
  std::vector<Data> inputs;
  std::vector<Named> settings;
  Storage outputs = Storage::dense;
  std::string target = "sm_90a";
  std::vector<std::pair<std::string, Data>> named_inputs;
  const Kernel* own = nullptr;  ///< Runs in place of the library's `kernel`.
  int max_cluster = 16;         ///< Of the simulated card.
};

/// Runs a library kernel on the simulator, and on the GPU if it has that target. Every element must
/// match the host's reference, and nothing around an output may change.
void check(const Trial& trial);
/// A kernel that has no outputs gives its first input, as it left it.
/// The outputs on the simulator, for values that a test spells out.
std::vector<Data> results(const Trial& trial);
/// Gives `judge` the outputs on the simulator, and then on the GPU if it has that target.
void for_each_result(const Trial& trial,
                     const std::function<void(const std::vector<Data>&)>& judge);
void check_refused(const Trial& trial, const std::string& cause);

}  // namespace kiln::test
