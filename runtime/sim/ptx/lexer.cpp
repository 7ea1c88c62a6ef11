#include "runtime/sim/ptx/lexer.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "runtime/error.h"

namespace kiln::sim {
namespace {

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$'; }

}  // namespace

void refuse_ptx(uint32_t line, const std::string& message) {
  throw Error("PTX line " + std::to_string(line) + ": " + message);
}

std::string printable(std::string_view text, size_t limit) {
  std::string result(text.substr(0, limit));
  for (char& c : result)
    if (static_cast<unsigned char>(c) < ' ' || c == 127) c = '?';
  return text.size() > limit ? result + "..." : result;
}

bool Lexer::at_line_marker() const {
  size_t ahead = 1;
  while (at(ahead) == ' ') ++ahead;
  return is_digit(at(ahead)) || text_.substr(position_ + ahead).starts_with("line");
}

void Lexer::skip_blanks() {
  while (true) {
    const char c = at();
    if (c == '\n' || c == ' ' || c == '\t' || c == '\r' || c == '\f') {
      line_ += c == '\n';
      ++position_;
    } else if (c == '/' && at(1) == '/') {
      const size_t end = std::min(text_.find('\n', position_), text_.size());
      const std::string_view comment = text_.substr(position_, end - position_);
      if (comment.starts_with("// kiln.")) notes.push_back(comment.substr(3));
      if (comment.ends_with(" inline asm")) in_inline_assembly = comment.starts_with("// begin");
      position_ = end;
    } else if (c == '#' && at_line_marker()) {
      position_ = std::min(text_.find('\n', position_), text_.size());
    } else if (position_ == 0 && text_.starts_with(byte_order_mark)) {
      position_ = byte_order_mark.size();
    } else if (c == '/' && at(1) == '*') {
      const size_t end = text_.find("*/", position_ + 2);
      if (end == std::string_view::npos) refuse_ptx(line_, "a comment is not closed");
      line_ += std::count(text_.begin() + position_, text_.begin() + end, '\n');
      position_ = end + 2;
    } else {
      return;
    }
  }
}

void Lexer::scan_word(bool dotted) {
  ++position_;
  while (true) {
    if (is_letter(at()) || is_digit(at()) || (dotted && at() == '.')) {
      ++position_;
    } else if (at() == ':' && at(1) == ':') {
      position_ += 2;
    } else {
      return;
    }
  }
}

void Lexer::scan_number() {
  const size_t start = position_;
  const char prefix = at() == '0' ? static_cast<char>(at(1) | 32) : '\0';
  const bool prefixed = prefix == 'x' || prefix == 'b' || prefix == 'f' || prefix == 'd';
  while (is_letter(at()) || is_digit(at()) || at() == '.') {
    const bool signed_exponent = !prefixed && (at() | 32) == 'e' && (at(1) == '-' || at(1) == '+');
    position_ += signed_exponent ? 2 : 1;
  }
  const std::string_view whole = text_.substr(start, position_ - start);
  std::string_view digits = whole.substr(prefixed ? 2 : 0);
  std::from_chars_result parsed{};
  if (!prefixed && digits.find_first_of(".eE") != std::string_view::npos) {
    double value = 0;
    parsed = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    token_.kind = Token::Kind::real;
    token_.bits = std::bit_cast<uint64_t>(value);
  } else {
    if (digits.ends_with('U')) digits.remove_suffix(1);
    const int base = prefix == 'b' ? 2 : prefixed ? 16 : whole[0] == '0' ? 8 : 10;
    parsed = std::from_chars(digits.data(), digits.data() + digits.size(), token_.bits, base);
    token_.kind = prefix == 'f'   ? Token::Kind::single
                  : prefix == 'd' ? Token::Kind::real
                                  : Token::Kind::integer;
  }
  if (parsed.ec != std::errc() || parsed.ptr != digits.data() + digits.size())
    refuse_ptx(line_, "'" + printable(whole) + "' is not a number");
}

Token Lexer::next() {
  const Token previous = token_;
  skip_blanks();
  const size_t start = position_;
  token_ = {.line = line_};
  const char c = at();
  if (c == '\0' && position_ + 1 >= text_.size()) return previous;  // C strings end in a NUL.
  if (is_digit(c) || (c == '.' && is_digit(at(1)))) {
    scan_number();
  } else if (is_letter(c) || c == '%') {
    token_.kind = Token::Kind::word;
    scan_word(true);
  } else if (c == '.' && is_letter(at(1))) {
    token_.kind = Token::Kind::directive;
    scan_word(false);
  } else if (c == '"') {
    token_.kind = Token::Kind::string;
    for (++position_; at() != '"'; position_ += at() == '\\' ? 2 : 1)
      if (at() == '\n' || at() == '\0') refuse_ptx(line_, "a string is not closed");
    ++position_;
  } else if (c > ' ' && c < 127) {
    token_.kind = Token::Kind::punctuation;
    const bool doubled = at(1) == c && std::string_view("<>&|").find(c) != std::string_view::npos;
    const bool compares =
        at(1) == '=' && std::string_view("<>=!").find(c) != std::string_view::npos;
    position_ += doubled || compares ? 2 : 1;
  } else {
    refuse_ptx(line_, "byte " + std::to_string(static_cast<unsigned char>(c)) + " is not PTX text");
  }
  token_.text = text_.substr(start, position_ - start);
  return previous;
}

}  // namespace kiln::sim
