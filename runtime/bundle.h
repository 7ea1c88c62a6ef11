#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "module.h"

// A bundle holds kernels compiled ahead of time; docs/bundle-format.md gives its bytes. It is code:
// damage is detected, but load only bundles that you trust.
namespace kiln {

KILN_API Module read_bundle(const std::string& path);
/// `bytes` need not outlive the call.
KILN_API Module parse_bundle(std::string_view bytes);

namespace detail {

struct BundledKernel {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<std::shared_ptr<const Variant>> variants;
};

}  // namespace detail

/// Collects variants for a bundle. It needs no GPU.
class KILN_API BundleWriter {
 public:
  enum class Branches {
    all,    ///< Serve every size that `choose` tells apart.
    taken,  ///< Serve only the sizes for which each `choose` answers as for the example.
  };

  /// Adds what serves calls like `example` on `target`. The example's dtypes, ranks, alignment,
  /// constants and `specialize`d values are fixed.
  void add(const Kernel& kernel, std::string_view target, const Call& example,
           Branches branches = Branches::all);
  std::string bytes() const;

 private:
  std::vector<detail::BundledKernel> kernels_;
  /// For each kernel, the variants for cards that refuse the clusters of its others.
  std::vector<std::vector<std::shared_ptr<const detail::Variant>>> narrower_;
};

}  // namespace kiln
