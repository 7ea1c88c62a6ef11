#include "runtime/internal/text.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace kiln::detail {

void append(std::string& text, double number) {
  std::array<char, 32> digits{};
  char* end = digits.data() + digits.size();
  text.append(digits.data(),
              std::to_chars(digits.data(), end, number, std::chars_format::general, 6).ptr);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    if (end > start) pieces.emplace_back(text.substr(start, end - start));
  }
  return pieces;
}

}  // namespace kiln::detail
