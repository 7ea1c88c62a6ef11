#pragma once

#include <map>
#include <string>

#include "runtime/plan.h"

namespace kiln::detail {

/// Makes cubins of PTX. It remembers them, so that a second try repeats only what has changed.
class Assembler {
 public:
  /// If `apart`, each launch gets a cubin of its own, and those are made side by side.
  explicit Assembler(bool apart) : apart_(apart) {}

  /// Replaces the cubins, the resources and the warnings, from the variant's PTX and target. The
  /// PTX's version is raised if its instructions need that.
  void fill_in(Variant& variant);

 private:
  bool apart_;
  std::map<std::string, Variant> known_;  // By the PTX.
};

}  // namespace kiln::detail
