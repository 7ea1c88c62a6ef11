#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <numeric>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/error.h"
#include "runtime/sim/simulator.h"

namespace kiln::test {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::StartsWith;

/// The simulator, and the GPU if it is a Hopper.
inline std::vector<Device*> devices() {
  if (has_gpu() && gpu().target() == simulator().target()) return {&simulator(), &gpu()};
  return {&simulator()};
}

inline std::vector<int64_t> table(int size, const std::function<int64_t(int)>& value) {
  std::vector<int64_t> values;
  for (int i = 0; i < size; ++i) values.push_back(value(i));
  return values;
}

/// 0, 1, 2 and so on, starting again at `period`.
inline Array counting(Device& device, DType type, const Shape& shape, int period = INT32_MAX) {
  const int size = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return {device, type, shape, table(size, [&](int i) { return i % period; })};
}

/// The message of the error that `action` has to throw.
inline std::string error_of(Error::Kind kind, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    INFO(error.what());
    CHECK(error.kind() == kind);
    return error.what();
  }
  return "no error";
}

}  // namespace kiln::test
