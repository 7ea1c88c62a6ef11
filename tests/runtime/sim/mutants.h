#pragma once

#include <functional>
#include <string>
#include <vector>

// Changes to Kiln's PTX, none of whose statements spans lines.
namespace kiln::test {

/// An instruction, or the text between two.
struct Statement {
  int line = 0;
  std::string text, guard, mnemonic, operands;
};

using Matcher = std::function<bool(const Statement&)>;

/// A thread runs `before`, then the mutant's instruction, then `after`, with no `cover` on the way.
/// The mnemonic `.entry` stands for the thread's start.
struct Hazard {
  Matcher before, cover, after;
};

class Listing {
 public:
  explicit Listing(const std::string& ptx);

  /// Each barrier, wait and fence.
  std::vector<const Statement*> synchronisation() const;
  /// A wait that is dropped passes at once.
  std::string without(const Statement& mutant) const;
  std::string trapping_at(const Statement& mutant) const;
  /// The same program, which traps if the hazard occurs. It needs none of the simulator's checks.
  std::string watching(const Statement& mutant, const Hazard& hazard) const;

 private:
  std::string rewritten(const std::function<std::string(const Statement&)>& text_for) const;

  std::vector<Statement> statements_;
};

/// Empty for a statement that does not synchronise.
std::string_view family_of(const Statement& statement);
/// All that the PTX ISA has this instruction of a `Listing` guard against; if none occurs, it is
/// needless. Empty where that depends on addresses.
std::vector<Hazard> hazards_without(const Statement& mutant);

}  // namespace kiln::test
