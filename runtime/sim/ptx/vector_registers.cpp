// A vector register is kept as one scalar register for each component: `.reg .v2 .u32 v` declares
// `v.x` and `v.y`, and the operand `v` becomes `{v.x, v.y}`.
#include "runtime/sim/ptx/vector_registers.h"

#include "runtime/sim/ptx/decoder.h"

namespace kiln::sim {
namespace {

const Variable* vector_named(const Function& function, uint32_t scope, std::string_view name) {
  for (;; scope = function.scopes[scope].parent) {
    const auto& variables = function.scopes[scope].variables;
    if (const auto found = variables.find(name); found != variables.end())
      return found->second.components.empty() ? nullptr : &found->second;
    if (scope == 0) return nullptr;
  }
}

void expand(const Function& function, uint32_t scope, std::vector<Term>& terms, bool in_list) {
  std::vector<Term> expanded;
  for (Term& term : terms) {
    expand(function, scope, term.parts, term.kind == Term::Kind::list);
    const std::string_view stem = term.name.substr(0, term.name.find('.'));
    const Variable* vector =
        term.kind == Term::Kind::name ? vector_named(function, scope, stem) : nullptr;
    if (vector != nullptr && stem == term.name) {
      std::vector<Term>& parts =
          in_list ? expanded : expanded.emplace_back(Term{.kind = Term::Kind::vector}).parts;
      for (const std::string_view name : vector->components)
        parts.push_back({.kind = Term::Kind::name, .name = name});
      continue;
    }
    if (const size_t index = component_index(term.name.substr(stem.size()));
        vector != nullptr && index < vector->components.size())
      term.name = vector->components[index];
    expanded.push_back(std::move(term));
  }
  terms = std::move(expanded);
}

}  // namespace

size_t component_index(std::string_view suffix) {
  const size_t place = suffix.size() == 2 ? std::string_view("xyzwrgba").find(suffix[1]) : SIZE_MAX;
  return place == SIZE_MAX ? place : place % 4;
}

void expand_vector_registers(Module& module, const Function& function, Statement& statement) {
  if (function.has_vector_registers) expand(function, statement.scope, statement.terms, false);
  if (!statement.mnemonic.starts_with("mov.v4") || statement.terms.size() != 2) return;
  Term& source = statement.terms[1];
  const std::string name(source.name);
  if (special_register(name + ".x").value == nullptr) return;
  source = {.kind = Term::Kind::vector};
  for (const char* suffix : component_suffixes)
    source.parts.push_back(
        {.kind = Term::Kind::name, .name = module.keep(name + suffix, statement.line)});
}

}  // namespace kiln::sim
