#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/sim/ptx/types.h"

// A PTX module as written. Names are views of its text, or of `Module::made_names`.
namespace kiln::sim {

/// An operand.
struct Term {
  enum class Kind : uint8_t {
    name,     ///< `name + bits`
    integer,  ///< `bits`
    single,   ///< a float's `bits`
    real,     ///< a double's `bits`
    address,  ///< `[parts...]`
    vector,   ///< `{parts...}`
    list,     ///< `(parts...)`
    pair,     ///< `parts[0] | parts[1]`
    element,  ///< `name[parts[0]]`
  };

  Kind kind = Kind::integer;
  bool negated = false;  ///< `!name`
  bool generic = false;  ///< `generic(name)`, in an initializer
  int8_t byte = -1;      ///< If not -1, an initializer takes only this byte of the value.
  std::string_view name;
  uint64_t bits = 0;
  std::vector<Term> parts;
};

struct Statement {
  std::string_view mnemonic;
  std::vector<Term> terms;
  std::string_view guard;
  bool guard_negated = false;
  uint32_t line = 0;
  uint32_t location = 0;  ///< Into `Module::locations`.
  uint32_t scope = 0;     ///< Into `Function::scopes`.
};

struct Variable {
  std::string_view name;
  Space space = Space::generic;  ///< `generic` for registers.
  Type type = Type::none;
  uint64_t bytes = 0;
  uint32_t alignment = 1;
  uint32_t family_size = 0;  ///< N in `%r<N>`.
  uint32_t line = 0;
  bool is_extern = false;
  std::vector<Term> initializer;
  uint32_t element_bytes = 0;                ///< Of an array.
  std::vector<std::string_view> components;  ///< Of a vector register.
};

/// What one pair of braces declares.
struct NameScope {
  uint32_t parent = 0;
  std::unordered_map<std::string_view, Variable> variables;
  std::unordered_map<std::string_view, Variable> families;
  std::unordered_map<std::string_view, uint32_t> labels;  ///< The statement that each precedes.
  std::unordered_map<std::string_view, std::vector<Term>> branch_targets;
};

/// The directives between an entry's parameters and its body; 0 where absent.
struct LaunchBounds {
  std::array<uint32_t, 3> required_threads{}, max_threads{}, required_cluster{};
  uint32_t min_blocks = 0, max_registers = 0, max_cluster_size = 0;
  bool grid_counts_clusters = false;
};

struct Function {
  std::string_view name;
  bool is_entry = false;
  bool has_body = false;
  bool has_vector_registers = false;
  std::string_view alias_of;
  uint32_t line = 0;
  LaunchBounds bounds;
  std::vector<std::string_view> results, parameters;  ///< Declared in scope 0.
  std::vector<NameScope> scopes;
  std::vector<Statement> statements;
};

/// A line of the author's source. Location 0 is "unknown".
struct SourceLocation {
  uint32_t file = 0, line = 0;
  uint32_t caller = 0;  ///< The location that this one was inlined at.
};

struct Module {
  std::string_view target;
  uint32_t target_line = 0;
  std::map<std::string_view, Variable> variables;
  std::map<std::string_view, Function> functions;
  std::map<uint32_t, std::string> files;
  std::vector<SourceLocation> locations{1};
  std::vector<std::string_view> notes;
  /// Names that the text implies but does not spell, such as `a2` for `a<4>`.
  std::deque<std::string> made_names;

  std::string_view keep(std::string name, uint32_t line);
};

Module parse_ptx(std::string_view text);

}  // namespace kiln::sim
