#pragma once

#include <map>

#include "dsl/row_graph.h"
#include "kernels/common.h"

namespace kiln::kernels {

using kiln::detail::RowGraph;

/// A tensor, and how its elements line up with the rows.
struct RowTensor {
  enum class Form : uint8_t {
    rows,     ///< It has the rows' shape.
    columns,  ///< It is as long as a row. Stored, it is a sum over rows, as in `column_sums`.
    each,     ///< It has one element for each row, in the rows' shape without their axis.
    scalar,   ///< It has no axes.
  };
  Tensor tensor;
  Form form = Form::rows;
};

/// A graph with its tensors.
struct RowJob {
  struct Output {
    RowGraph::Result result;
    RowTensor to;
  };

  RowGraph graph;
  std::map<int, RowTensor> inputs;  ///< By node. Any other node there is loaded, not computed.
  std::vector<Output> outputs;

  /// Which nodes the outputs and checks need.
  std::vector<bool> needed() const;
};

/// Launches the job over the rows along `axis` of `lead`, whose layout decides the tiling.
void launch_passes(RowJob job, const Tensor& lead, int axis, Location where);

}  // namespace kiln::kernels
