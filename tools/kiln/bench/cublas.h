#pragma once

#include <map>

#include "tools/kiln/bench/buffers.h"
#include "tools/kiln/bench/library_handle.h"

namespace kiln::bench {

/// cuBLASLt, opened at run time, as the baseline for matrix products.
class Cublas {
 public:
  /// Throws if the library cannot be opened.
  explicit Cublas(Rig& rig);

  /// Whether c = a b is a plain product that cuBLASLt can do.
  static bool takes(const TensorView& a, const TensorView& b, const TensorView& c);
  /// c = a b, by the fastest of the heuristic's candidates, which are timed once for each shape.
  /// The rotations must outlive the result.
  Contender matmul(const Rotation& a, const Rotation& b, const Rotation& c);
  /// y = GELU(x weight' + bias), likewise.
  Contender linear_gelu(const Rotation& x, const Rotation& weight, const Rotation& bias,
                        const Rotation& y);

 private:
  struct Candidate;
  struct Product;

  Contender fastest(const std::shared_ptr<const Product>& product, const std::string& key,
                    const Rotation& a, const Rotation& b, const Rotation& c);
  Contender contender(const std::shared_ptr<const Product>& product, const Candidate& candidate,
                      const Rotation& a, const Rotation& b, const Rotation& c) const;

  Rig& rig_;
  LibraryHandle library_;
  void* handle_ = nullptr;
  Rotation workspace_;
  std::map<std::string, size_t> fastest_;
};

}  // namespace kiln::bench
