#pragma once

#include <optional>

#include "common.h"

namespace kiln::kernels {

/// A reduction over a list of values, such as argmax's (value, index).
struct Reduction {
  /// The list for elements of the inputs, given their indices on the axis.
  std::function<Values(const Values& elements, const Value& index)> lift;
  Values identity;  ///< Each has the type of its place in the list.
  Combiner combine;
  std::function<Value(const Values& totals)> finish = [](const Values& v) { return v.back(); };
  /// An element that lifts to the identity, if there is one. It saves masking.
  std::optional<double> padding;
  /// A quicker way to reduce axis 1 of lifted tiles to extent 1, if there is one.
  std::function<Values(const Values& terms)> reduce_rows;
};

/// The combiner of sums.
Values add_each(const Values& a, const Values& b);

/// Reduces `axis` of the inputs, which have one shape, into one element of `y` for each row. The
/// order of combining depends on the shape alone.
void reduce_axis(std::vector<Tensor> inputs, int axis, Reduction reduction, const Tensor& y);
/// The sum along `axis`, in x's type.
void sum_axis(const Tensor& x, int axis, const Tensor& y);

}  // namespace kiln::kernels
