#pragma once

#include "tests/kernels/harness.h"

namespace kiln::test {

struct RowShape {
  DType dtype;
  int64_t rows, length;
  Storage storage = Storage::dense;
  std::string target = "sm_90a";

  Data matrix(double mean = 0, double deviation = 1) const {
    return normal(dtype, {rows, length}, mean, deviation).stored(storage);
  }
  Data vector() const { return normal(dtype, {length}); }
  void check(const std::string& kernel, const std::vector<Data>& inputs,
             const std::vector<Named>& settings = {}) const {
    test::check({kernel, inputs, settings, storage, target});
  }
};

/// One of each way in which `for_rows` tiles.
inline const RowShape row_shapes[] = {
    {f32, 3, 1},
    {bf16, 700, 7},                          // Many rows in a block.
    {f16, 9, 1024},                          // A row in a warp, exactly.
    {f64, 5, 333, Storage::odd},             // Unaligned and short.
    {bf16, 67, 5001},                        // A block's row, which starts at every misalignment.
    {bf16, 3, 20008},                        // A cluster's row.
    {f32, 2, 20011, Storage::odd, "sm_80"},  // Streamed, as there is no cluster.
    {f32, 70, 45, Storage::transposed},      // Rows that lie side by side.
    {f32, 4, 100, Storage::reversed},
};

/// Streamed by a whole cluster.
inline const RowShape longest_rows = {bf16, 2, 530'001};

}  // namespace kiln::test
