#pragma once

#include <string>
#include <vector>

namespace kiln::bench {

/// A kernel's name, then its INPUT and KEY=VALUE words.
using Case = std::vector<std::string>;

/// The cases that a kernel's speed is judged on; none for a kernel that is not the library's.
std::vector<Case> standard_cases(const std::string& kernel);

Case split_words(const std::string& line);

}  // namespace kiln::bench
