#pragma once

#include "dsl/tensor_memory.h"

namespace kiln::detail {

/// As PTX names them. Each `group` elements share a scale.
struct ScaledTypes {
  std::string_view element, scale;
  int group = 0;
};

ScaledTypes types_of(BlockFormat format);
/// Bytes [rows, count] as products read them from tensor memory: u32[128, rows * count / 128].
Value scale_cells(const Tensor& scales);

}  // namespace kiln::detail
