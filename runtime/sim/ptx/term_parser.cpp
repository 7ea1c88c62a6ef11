#include "runtime/sim/ptx/term_parser.h"

#include <bit>

namespace kiln::sim {
namespace {

constexpr int max_nesting = 64;

using Kind = Token::Kind;

}  // namespace

void TermParser::expect(std::string_view text) {
  if (!accept(text)) unexpected("'" + std::string(text) + "'");
}

Token TermParser::expect(Kind kind, const char* wanted) {
  if (peek().kind != kind) unexpected(wanted);
  return lexer_.next();
}

void TermParser::unexpected(const std::string& wanted) const {
  refuse_ptx(
      peek().line,
      "expected " + wanted + ", but " +
          (peek().kind == Kind::end ? "the file ends" : "found '" + printable(peek().text) + "'"));
}

void TermParser::skip_past(std::string_view text) {
  while (!accept(text)) {
    if (peek().kind == Kind::end) expect(text);
    lexer_.next();
  }
}

void TermParser::check_nesting(int depth) const {
  if (depth > max_nesting) refuse_ptx(peek().line, "brackets nest more than 64 deep");
}

uint32_t TermParser::parse_count() {
  if (accept("WARP_SZ")) return warp_size;
  if (peek().bits > UINT32_MAX) unexpected("a number below 2^32");
  return expect(Kind::integer, "a number").bits;
}

std::vector<Term> TermParser::parse_terms(std::string_view closer, int depth, bool lists) {
  std::vector<Term> terms;
  if (accept(closer)) return terms;
  terms.reserve(4);
  do {
    if (lists && accept("("))
      terms.push_back({.kind = Term::Kind::list, .parts = parse_terms(")", depth + 1)});
    else
      terms.push_back(parse_term(depth + 1));
  } while (accept(","));
  expect(closer);
  return terms;
}

Term TermParser::parse_term(int depth) {
  check_nesting(depth);
  if (accept("[")) {
    Term address{.kind = Term::Kind::address, .parts = parse_terms("]", depth)};
    accept(".unified");
    return address;
  }
  if (accept("{")) return {.kind = Term::Kind::vector, .parts = parse_terms("}", depth)};
  const bool negated = accept("!");
  if (at_name()) {
    Term term = parse_named(depth);
    term.negated = negated;
    if (!accept("|")) return term;
    return {.kind = Term::Kind::pair, .parts = {term, parse_named(depth)}};
  }

  const uint32_t line = peek().line;
  const Constant first = parse_unary(depth);
  if (first.bits != 0 && accept("(")) {  // 0xFF00(name) is one byte of an address.
    Term term = parse_term(depth + 1);
    term.byte = std::countr_zero(first.bits) / 8;
    expect(")");
    return term;
  }
  const Constant value = parse_expression(negated ? apply_unary("!", first, line) : first, depth);
  return {.kind = value.kind, .bits = value.bits};
}

Term TermParser::parse_named(int depth) {
  Term term{.kind = Term::Kind::name, .name = expect(Kind::word, "a name").text};
  if (peek().kind == Kind::directive && peek().text.size() == 2)  // As in `%tid .x`.
    term.name = module_.keep(std::string(term.name) + std::string(lexer_.next().text), peek().line);
  if (term.name == "generic" && accept("(")) {
    term.name = expect(Kind::word, "a name").text;
    term.generic = true;
    expect(")");
  } else if (accept("[")) {
    term.kind = Term::Kind::element;
    term.parts = {parse_term(depth + 1)};
    expect("]");
    return term;
  }
  // A minus sign is left to the expression, as its first operand's.
  if (accept("+") || peek().text == "-") term.bits = parse_offset(depth);
  return term;
}

Word TermParser::parse_offset(int depth) {
  const Constant offset = parse_expression(depth);
  if (offset.kind != Term::Kind::integer)
    refuse_ptx(peek().line, "only an integer can be added to a name");
  return offset.bits;
}

Constant TermParser::parse_unary(int depth) {
  check_nesting(depth);
  const Token token = peek();
  if (accept("+") || accept("-") || accept("!") || accept("~"))
    return apply_unary(token.text, parse_unary(depth + 1), token.line);
  if (accept("(")) {
    const std::string_view type = peek().text;
    if (accept(".s64") || accept(".u64")) {
      expect(")");
      return apply_unary(type, parse_unary(depth + 1), token.line);
    }
    const Constant inner = parse_expression(depth + 1);
    expect(")");
    return inner;
  }
  if (accept("WARP_SZ")) return {.bits = warp_size};
  if (token.kind == Kind::single) return {Term::Kind::single, lexer_.next().bits};
  if (token.kind == Kind::real) return {Term::Kind::real, lexer_.next().bits};
  expect(Kind::integer, "an operand");
  return {.bits = token.bits, .is_unsigned = token.text.ends_with('U') || token.bits > INT64_MAX};
}

Constant TermParser::parse_binary(Constant left, int least_precedence, int depth) {
  while (precedence_of(peek().text) >= least_precedence) {
    const Token symbol = lexer_.next();
    const Constant right = parse_binary(parse_unary(depth), precedence_of(symbol.text) + 1, depth);
    left = apply_binary(symbol.text, left, right, symbol.line);
  }
  return left;
}

Constant TermParser::parse_expression(Constant first, int depth) {
  const Constant condition = parse_binary(first, 1, depth);
  if (!accept("?")) return condition;
  const Constant if_true = parse_expression(depth + 1);
  expect(":");
  const Constant if_false = parse_expression(depth + 1);
  return apply_unary("!", condition, peek().line).bits == 0 ? if_true : if_false;
}

}  // namespace kiln::sim
