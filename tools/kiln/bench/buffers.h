#pragma once

#include "tools/kiln/bench/rig.h"
#include "tools/kiln/npy.h"

namespace kiln::bench {

/// A tensor's memory as a repeating pattern, so that gigabytes cost one small upload and the host
/// knows every element without a download.
struct Pattern {
  std::shared_ptr<const HostTensor> period;
  int64_t start = 0;  ///< The element of the period that memory begins with.

  /// Standard normal floats, or integers in [0, bound). The period is prime, so no two rows of a
  /// tensor are alike; `seed` tells tensors apart.
  static Pattern random(DType dtype, int64_t bound, int seed);
  /// The element at each offset.
  std::function<double(int64_t)> reader() const;
};

/// Several copies of one dense tensor, to be used in turn.
class Rotation {
 public:
  Rotation(Rig& rig, const TensorView& tensor, size_t copies);

  /// How many copies keep an operation that touches `bytes` out of L2. It is at least two.
  static size_t copies_for(const Rig& rig, size_t bytes);

  TensorView operator[](size_t turn) const;
  void fill(const Pattern& pattern) const;
  /// Sets every bit, which makes floats NaN, so that an element left unwritten fails its check.
  void poison() const;

 private:
  Rig* rig_;
  TensorView tensor_;
  size_t bytes_, pitch_, copies_;
  std::shared_ptr<void> memory_;
};

}  // namespace kiln::bench
