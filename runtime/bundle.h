#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "module.h"
#include "ranges.h"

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
    all,      ///< Serve every size.
    aligned,  ///< Likewise, but rows that are a multiple of 16 bytes in the example must stay so.
    taken,    ///< Serve only the sizes for which each `choose` answers as for the example.
  };

  /// Adds what serves calls like `example` on `target`. The example's dtypes, ranks, order of axes,
  /// constants and `specialize`d values are fixed.
  void add(const Kernel& kernel, std::string_view target, const Call& example,
           Branches branches = Branches::all);
  /// Adds only what serves the calls in `ranges`. A size outside them is refused, with the range.
  void add(const Kernel& kernel, std::string_view target, const Call& largest,
           std::span<const SizeRange> ranges);
  std::string bytes() const;

 private:
  using Variants = std::vector<std::shared_ptr<const detail::Variant>>;
  /// `narrower` gets the widest of the variants' clusters.
  void add(const Kernel& kernel, const Variants& variants,
           const std::function<Variants(int)>& narrower);

  std::vector<detail::BundledKernel> kernels_;
  /// For each kernel, the variants for cards that refuse the clusters of its others.
  std::vector<Variants> narrower_;
};

}  // namespace kiln
