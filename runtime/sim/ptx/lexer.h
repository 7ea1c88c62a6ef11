#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::sim {

/// Throws the error for PTX that cannot be run.
[[noreturn]] void refuse_ptx(uint32_t line, const std::string& message);

/// Text from a PTX file, made short and printable for a message.
std::string printable(std::string_view text, size_t limit = 80);

struct Token {
  enum class Kind : uint8_t { end, word, directive, integer, single, real, string, punctuation };

  Kind kind = Kind::end;
  std::string_view text;
  uint64_t bits = 0;  ///< Of a number: an integer, a float or a double.
  uint32_t line = 1;
};

/// Splits PTX into tokens. A word keeps its dotted suffixes, as in `ld.shared::cta.u32`.
class Lexer {
 public:
  explicit Lexer(std::string_view text, uint32_t line = 1) : text_(text), line_(line) { next(); }

  const Token& peek() const { return token_; }
  Token next();
  /// Another lexer, which starts at this token.
  Lexer look_ahead() const {
    return Lexer(text_.substr(position_ - token_.text.size()), token_.line);
  }

  /// The comments that begin with "kiln.", without the slashes.
  std::vector<std::string_view> notes;
  bool in_inline_assembly = false;

 private:
  char at(size_t ahead = 0) const {
    return position_ + ahead < text_.size() ? text_[position_ + ahead] : '\0';
  }
  /// Whether a `#` begins what the C preprocessor leaves, such as `# 12 "file"`.
  bool at_line_marker() const;
  void skip_blanks();
  void scan_number();
  void scan_word(bool dotted);

  std::string_view text_;
  size_t position_ = 0;
  uint32_t line_;
  Token token_;
};

}  // namespace kiln::sim
