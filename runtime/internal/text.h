#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/dtype.h"
#include "runtime/error.h"

// Messages are joined from pieces: fmt would be a fifth of this library's size.
namespace kiln::detail {

inline void append(std::string& text, std::string_view piece) { text += piece; }
inline void append(std::string& text, DType type) { text += name_of(type); }
void append(std::string& text, std::integral auto number) { text += std::to_string(number); }
/// To six digits.
KILN_API void append(std::string& text, double number);

/// The pieces between separators, without the empty ones.
KILN_API std::vector<std::string> split(std::string_view text, char separator);

template <class... Pieces>
[[gnu::noinline]] std::string concat(const Pieces&... pieces) {
  std::string text;
  (append(text, pieces), ...);
  return text;
}

/// Reports the caller's mistake.
template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Pieces&... pieces) {
  throw Error(concat(pieces...));
}

/// Reports a failure that is not the caller's mistake.
template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Pieces&... pieces) {
  throw Error(concat(pieces...), Error::Kind::failure);
}

}  // namespace kiln::detail
