#include "runtime/bundle.h"

#include <algorithm>

#include "runtime/internal/call_range.h"
#include "runtime/internal/clusters.h"
#include "runtime/internal/files.h"
#include "runtime/internal/text.h"
#include "runtime/internal/variant_table.h"
#include "runtime/internal/wire.h"

namespace kiln {
namespace {

using detail::BundledKernel;
using detail::refuse;
using Variants = std::vector<std::shared_ptr<const detail::Variant>>;

void check_defaults(const BundledKernel& kernel) {
  for (const Parameter& parameter : kernel.parameters) {
    if (parameter.default_value.kind == Argument::Kind::tensor) {
      refuse(kernel.name, ": the default of '", parameter.name,
             "' is a tensor, which a bundle cannot hold");
    }
  }
}

Module parse(std::string_view bytes, std::string_view what) {
  try {
    std::vector<Kernel> kernels;
    for (BundledKernel& kernel :
         detail::parse_kernels(detail::unseal(detail::bundle_magic, bytes))) {
      check_defaults(kernel);
      kernels.emplace_back(std::move(kernel.name), std::move(kernel.parameters), kernel.variants);
    }
    return Module(std::move(kernels));
  } catch (const Error& error) {
    refuse("cannot load ", what, ": ", error.what());
  }
}

int assumption_count(const detail::Variant& variant) {
  int count = 0;
  for (const detail::ArgumentType& type : variant.plan.signature) {
    const detail::TensorClass& layout = type.layout;
    count += (layout.unit_axis >= 0) + layout.aligned_base + layout.aligned_strides +
             layout.aligned_extent + layout.small;
  }
  return count;
}

bool contains(const Variants& variants, const detail::Variant& variant) {
  return std::ranges::any_of(variants, [&](const auto& other) {
    return other->ptx == variant.ptx && serialize(*other) == serialize(variant);
  });
}

void insert(Variants& variants, const std::shared_ptr<const detail::Variant>& variant) {
  if (contains(variants, *variant)) return;
  // The first variant that fits is taken, so a general one must not hide a faster one.
  const auto more_general = [&](const auto& other) {
    return assumption_count(*other) < assumption_count(*variant);
  };
  variants.insert(std::ranges::find_if(variants, more_general), variant);
}

/// The lengths of the call's rows that the kernel has `specialize`d: with such rows one element
/// longer, no variant's guards hold.
std::vector<int64_t> fixed_lengths(const Kernel& kernel, const std::vector<Argument>& arguments,
                                   const Variants& variants) {
  const auto length_in = [](Argument& argument) -> int64_t* {
    if (argument.kind != Argument::Kind::tensor) return nullptr;
    const int axis = detail::classify(argument.tensor).unit_axis;
    return axis < 0 ? nullptr : &argument.tensor.shape[axis];
  };
  std::vector<int64_t> fixed;
  for (Argument argument : arguments) {
    const int64_t* length = length_in(argument);
    if (length == nullptr) continue;
    std::vector<Argument> longer = arguments;
    for (Argument& other : longer)
      if (int64_t* own = length_in(other); own != nullptr && *own == *length) ++*own;
    const auto serves = [&](const auto& variant) {
      return std::ranges::all_of(variant->plan.guards, [&](detail::ExprId guard) {
        return detail::evaluate(variant->plan.expressions, guard, kernel.parameters(), longer) != 0;
      });
    };
    if (std::ranges::none_of(variants, serves)) fixed.push_back(*length);
  }
  return fixed;
}

}  // namespace

Module read_bundle(const std::string& path) {
  return parse(detail::read_whole_file(path), "the bundle " + path);
}

Module parse_bundle(std::string_view bytes) { return parse(bytes, "a bundle"); }

void BundleWriter::add(const Kernel& original, std::string_view target, const Call& example,
                       Branches branches) {
  const detail::BoundCall bound(original.table().interface(), example);
  const bool all_sizes = branches != Branches::taken;
  const auto add_with_narrower = [&](detail::VariantTable& table, const Variants& variants) {
    add(original, variants,
        [&](int widest) { return table.compile_narrower(target, bound, widest, all_sizes); });
  };
  const Kernel kernel(original.table().for_export());
  const Variants variants =
      all_sizes ? kernel.all_variants(target, example) : Variants{kernel.variant(target, example)};
  add_with_narrower(kernel.table(), variants);
  if (branches != Branches::all || kernel.table().source() == nullptr) return;

  std::vector<Argument> arguments(bound.arguments().begin(), bound.arguments().end());
  const std::vector<TensorView> outputs = kernel.outputs(target, example);
  for (size_t given = bound.size() - bound.parameter_count(); given < outputs.size(); ++given)
    arguments.emplace_back(outputs[given]);
  const std::vector<int64_t> fixed = fixed_lengths(kernel, arguments, variants);
  if (std::ranges::none_of(arguments, [&](const Argument& argument) {
        return argument.kind == Argument::Kind::tensor &&
               detail::classify(argument.tensor) != detail::classify(argument.tensor, &fixed);
      }))
    return;
  const auto ragged = original.table().for_export(fixed);
  try {
    add_with_narrower(*ragged, ragged->compile_all(target, bound));
  } catch (const Error& error) {
    // A kernel that refuses such rows refuses them in its bundle too.
    if (error.kind() != Error::Kind::bad_input) throw;
  }
}

void BundleWriter::add(const Kernel& original, std::string_view target, const Call& largest,
                       std::span<const SizeRange> ranges) {
  const Kernel kernel(original.table().for_export());
  const detail::CallRange calls(kernel.table().interface(), largest, ranges);
  const auto cover = [&](detail::VariantTable& table, const detail::Place& place) {
    Variants variants;
    for (const detail::Executable* executable : calls.cover(table, place))
      variants.push_back(calls.confine(*executable->variant()));
    return variants;
  };
  add(kernel, cover(kernel.table(), target), [&](int widest) -> Variants {
    if (widest <= detail::narrowest_cluster_limit || kernel.table().source() == nullptr) return {};
    detail::Place place(target);
    place.max_cluster = detail::narrowest_cluster_limit;
    try {
      return cover(*kernel.table().untuned(), place);
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::bad_input) throw;
      return {};  // The author has fixed the cluster's size.
    }
  });
}

void BundleWriter::add(const Kernel& kernel, const Variants& variants,
                       const std::function<Variants(int)>& narrower) {
  const BundledKernel added{kernel.name(),
                            {kernel.parameters().begin(), kernel.parameters().end()}};
  check_defaults(added);
  auto entry = std::ranges::find(kernels_, added.name, &BundledKernel::name);
  if (entry == kernels_.end()) entry = kernels_.insert(entry, added);
  if (detail::serialize(entry->parameters) != detail::serialize(added.parameters)) {
    refuse("two different kernels are named '", added.name, "'");
  }
  int widest = 1;
  for (const auto& variant : variants) {
    insert(entry->variants, variant);
    widest = std::max(widest, widest_cluster(variant->plan));
  }
  narrower_.resize(kernels_.size());
  for (const auto& variant : narrower(widest)) insert(narrower_[entry - kernels_.begin()], variant);
}

std::string BundleWriter::bytes() const {
  std::vector<BundledKernel> kernels = kernels_;
  // These come last, from clusters of 8 down, so that only a card that refuses the others takes
  // them.
  for (int blocks = 8; blocks > 0; --blocks)
    for (size_t i = 0; i < narrower_.size(); ++i)
      for (const auto& variant : narrower_[i])
        if (widest_cluster(variant->plan) == blocks && !contains(kernels[i].variants, *variant))
          kernels[i].variants.push_back(variant);
  return detail::seal(detail::bundle_magic, detail::serialize(kernels));
}

}  // namespace kiln
