#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/bundle.h"
#include "runtime/plan.h"

// The bytes of bundles and cache entries, as docs/bundle-format.md gives them.
namespace kiln::detail {

inline constexpr uint32_t format_version = 3;
inline constexpr size_t envelope_bytes = 32;
inline constexpr std::string_view bundle_magic = "KILNBNDL";

/// Puts an 8-byte `magic`, the version, the length and a checksum before `payload`.
KILN_API std::string seal(std::string_view magic, std::string_view payload,
                          uint32_t version = format_version);
struct Unsealed {
  uint32_t version = format_version;
  std::string_view payload;
};
/// Throws if `bytes` are foreign, newer, truncated or damaged.
Unsealed unseal(std::string_view magic, std::string_view bytes);

/// 32 hexadecimal digits.
KILN_API std::string digest(std::string_view bytes);

std::string serialize(const std::vector<Parameter>& parameters);
std::string serialize(const std::vector<BundledKernel>& kernels);
KILN_API std::string serialize(const Variant& variant);
// These check the encoding. `validate` checks what a plan says.
std::vector<BundledKernel> parse_kernels(const Unsealed& bundle);
KILN_API Variant parse_variant(std::string_view payload);

}  // namespace kiln::detail
