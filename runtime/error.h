#pragma once

#include <stdexcept>
#include <string>

#include "api.h"

namespace kiln {

/// Every failure that Kiln reports. The message is a few lines: where, what, and what would work.
class KILN_API Error : public std::runtime_error {
 public:
  /// Each value is the `kiln` command's exit status.
  enum class Kind { failure = 1, bad_input = 2, finding = 3 };

  explicit Error(const std::string& message, Kind kind = Kind::bad_input)
      : std::runtime_error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace kiln
