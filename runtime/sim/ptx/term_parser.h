#pragma once

#include "runtime/sim/ptx/constants.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {

/// The part of the parser that reads tokens, operands and constant expressions.
class TermParser {
 protected:
  explicit TermParser(std::string_view text) : lexer_(text) {}

  const Token& peek() const { return lexer_.peek(); }
  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    lexer_.next();
    return true;
  }
  void expect(std::string_view text);
  Token expect(Token::Kind kind, const char* wanted);
  [[noreturn]] void unexpected(const std::string& wanted) const;
  void skip_past(std::string_view text);
  void check_nesting(int depth) const;

  uint32_t parse_count();
  Term parse_term(int depth);
  /// With `lists`, as in a call, parentheses hold a list and not an expression.
  std::vector<Term> parse_terms(std::string_view closer, int depth, bool lists = false);

  Lexer lexer_;
  Module module_;

 private:
  bool at_name() const { return peek().kind == Token::Kind::word && peek().text != "WARP_SZ"; }
  Term parse_named(int depth);
  Word parse_offset(int depth);
  Constant parse_unary(int depth);
  Constant parse_binary(Constant left, int least_precedence, int depth);
  /// The rest of an expression whose first operand has been read.
  Constant parse_expression(Constant first, int depth);
  Constant parse_expression(int depth) { return parse_expression(parse_unary(depth), depth); }
};

}  // namespace kiln::sim
