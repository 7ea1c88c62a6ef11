#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "runtime/kernel.h"

// What the library's kernels should compute, straight from the definitions, in double precision
// and one element at a time, so that a few elements of a huge output can be checked.
namespace kiln::bench {

struct Operand {
  std::vector<int64_t> shape;
  std::function<double(int64_t)> at;  ///< By row-major index.
  DType dtype = f32;
};

struct Problem {
  /// Takes the numbers among `given`, and the defaults of the others.
  void set_numbers(std::span<const Parameter> parameters, std::span<const Named> given);

  std::vector<Operand> tensors;  ///< In the order of the parameters; absent ones are left out.
  std::map<std::string, double, std::less<>> numbers;
};

struct Expected {
  double value = 0;
  /// The size of the terms that were added up to give it, which bounds the error of doing so.
  double magnitude = 0;

  /// Whether `actual` is the value, computed in f32 or better and rounded to `dtype`.
  bool admits(double actual, DType dtype) const;
};

/// Gives an element of an output, by row-major index. It refers to its problem.
using Reference = std::function<Expected(int output, int64_t index)>;

/// Empty for a kernel that has none.
Reference reference_for(const std::string& kernel, const Problem& problem);

/// The distance from 1 to the next number of a floating type; 0 for the others.
double epsilon_of(DType dtype);

}  // namespace kiln::bench
