#pragma once

#include <string>
#include <vector>

#include "compiler/codegen/nvrtc.h"

// NVRTC's PTX becomes part of Kiln's module as text. Linking the two as separate modules would keep
// the calls, serialise wgmma, and lose the roles' register budgets.
namespace kiln::detail {

/// The attribute of an MLIR module that holds such text, to go before its kernels.
inline constexpr const char* foreign_ptx_attribute = "kiln.foreign_ptx";
/// The attribute of a dispatch that gives its blocks' threads in y and z.
inline constexpr const char* block_attribute = "kiln.block";

struct ForeignKernel {
  std::string file;  ///< The directive that its line information refers to, the same for all.
  std::string entry;
  std::string declarations;  ///< The whole module without its header, its names made unique.
};
ForeignKernel adopt_kernel(const CudaModule& module);

struct ForeignBody {
  std::string declarations;  ///< The tables and functions that the body refers to.
  std::string text;          ///< Inline PTX, in which KILN_OPERAND_k has become `$k`.
};
/// The body of the module's entry, which takes no parameters.
ForeignBody adopt_body(const CudaModule& module);

/// The initial contents of the module's array `name`, without any zeros at its end.
std::vector<int> bytes_of_array(const CudaModule& module, const std::string& name);

}  // namespace kiln::detail
