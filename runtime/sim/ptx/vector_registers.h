#pragma once

#include "runtime/sim/ptx/syntax.h"

namespace kiln::sim {

inline constexpr const char* component_suffixes[] = {".x", ".y", ".z", ".w"};
/// 0 to 3 for ".x" to ".w", or ".r" to ".a"; else SIZE_MAX.
size_t component_index(std::string_view suffix);

/// Rewrites a statement's vector registers, special ones too, as their components.
void expand_vector_registers(Module& module, const Function& function, Statement& statement);

}  // namespace kiln::sim
