#include <algorithm>
#include <bit>
#include <tuple>

#include "kiln/runtime/error.h"
#include "kiln/runtime/sim/lexer.h"
#include "kiln/runtime/sim/syntax.h"

namespace kiln::sim {
namespace {

constexpr size_t max_text_bytes = size_t{256} << 20;
constexpr uint64_t max_variable_bytes = uint64_t{1} << 30;
constexpr int max_nesting = 64;

using Kind = Token::Kind;

std::string unescape(std::string_view literal) {
  std::string text;
  const auto is_octal = [&](size_t i) { return literal[i] >= '0' && literal[i] <= '7'; };
  for (size_t i = 1; i + 1 < literal.size(); ++i) {
    const bool escaped = literal[i] == '\\';
    if (escaped) ++i;
    if (escaped && is_octal(i)) {
      int code = 0;
      for (int digits = 0; digits < 3 && is_octal(i); ++digits)
        code = code * 8 + literal[i++] - '0';
      text += static_cast<char>(code);
      --i;
    } else {
      text += literal[i];
    }
  }
  return printable(text, 1024);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : lexer_(text) {}

  Module parse() {
    if (!accept(".version")) unexpected("'.version', which begins a PTX file");
    expect(Kind::real, "a version");
    while (peek().kind != Kind::end) parse_top_level();
    if (module_.target.empty()) refuse_ptx(peek().line, "the file has no .target");
    module_.notes = std::move(lexer_.notes);
    return std::move(module_);
  }

 private:
  const Token& peek() const { return lexer_.peek(); }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    lexer_.next();
    return true;
  }

  [[noreturn]] void unexpected(const std::string& wanted) const {
    refuse_ptx(peek().line,
               "expected " + wanted + ", but " +
                   (peek().kind == Kind::end ? "the file ends"
                                             : "found '" + printable(peek().text) + "'"));
  }

  void expect(std::string_view text) {
    if (!accept(text)) unexpected("'" + std::string(text) + "'");
  }

  Token expect(Kind kind, const char* wanted) {
    if (peek().kind != kind) unexpected(wanted);
    return lexer_.next();
  }

  uint32_t parse_count() {
    if (peek().bits > UINT32_MAX) unexpected("a number below 2^32");
    return expect(Kind::integer, "a number").bits;
  }

  void skip_past(std::string_view text) {
    while (!accept(text)) {
      if (peek().kind == Kind::end) expect(text);
      lexer_.next();
    }
  }

  void check_nesting(int depth) const {
    if (depth > max_nesting) refuse_ptx(peek().line, "brackets nest more than 64 deep");
  }

  void parse_top_level() {
    if (accept(".target")) {
      module_.target_line = peek().line;
      module_.target = expect(Kind::word, "a target").text;
      while (accept(",")) expect(Kind::word, "a target option");
    } else if (accept(".address_size")) {
      if (!accept("64")) unexpected("64, the only address size supported");
    } else if (accept(".file")) {
      parse_file();
    } else if (accept(".section")) {
      skip_past("}");
    } else if (accept(".pragma")) {
      skip_past(";");
    } else {
      const bool is_extern = accept(".extern");
      if (!accept(".visible") && !accept(".weak")) accept(".common");
      if (peek().text == ".entry" || peek().text == ".func") return parse_function();
      if (!at_declaration() || peek().text == ".reg" || peek().text == ".param")
        unexpected("a function, a variable or a directive");
      for (Variable& variable : parse_declaration()) {
        variable.is_extern = is_extern;
        module_.variables[variable.name] = std::move(variable);
      }
    }
  }

  void parse_file() {
    const uint32_t index = parse_count();
    std::string path = unescape(expect(Kind::string, "a file name").text);
    if (peek().kind == Kind::string) {  // The first was its directory.
      const std::string name = unescape(lexer_.next().text);
      path = name.starts_with('/') || path.empty() ? name : path + "/" + name;
    }
    while (accept(",")) expect(Kind::integer, "a number");
    module_.files[index] = path;
  }

  using Position = std::tuple<uint32_t, uint32_t, uint32_t>;
  Position parse_position() { return {parse_count(), parse_count(), parse_count()}; }

  void parse_location() {
    // LLVM counts each line of inline assembly as a further line of the source.
    const bool made_up = lexer_.in_inline_assembly && location_ != 0;
    const Position position = parse_position();
    SourceLocation location{std::get<0>(position), std::get<1>(position)};
    while (accept(",")) {
      if (accept("function_name")) {
        if (peek().kind == Kind::directive) lexer_.next();
        parse_term(0);
        continue;
      }
      expect("inlined_at");
      const Position caller = parse_position();
      auto [known, added] = latest_at_.try_emplace(caller, module_.locations.size());
      if (added) module_.locations.push_back({std::get<0>(caller), std::get<1>(caller)});
      location.caller = known->second;
    }
    if (made_up || location.line == 0)
      return;  // Code that the compiler made up stays with the last line.
    location_ = latest_at_[position] = module_.locations.size();
    module_.locations.push_back(location);
  }

  bool at_declaration() const {
    const std::string_view text = peek().text;
    return text == ".reg" || text == ".param" || text == ".local" || text == ".shared" ||
           text == ".global" || text == ".const";
  }

  /// Everything before the name.
  Variable parse_variable_type() {
    if (!at_declaration()) unexpected("a declaration");
    Variable variable{.line = peek().line};
    const std::string_view space = lexer_.next().text;
    variable.space = space == ".param"    ? Space::param
                     : space == ".local"  ? Space::local
                     : space == ".shared" ? Space::shared
                     : space == ".global" ? Space::global
                     : space == ".const"  ? Space::constant
                                          : Space::generic;
    uint32_t elements = 1;
    bool is_pointer = false;  // What follows .ptr describes the memory pointed at.
    while (peek().kind == Kind::directive) {
      if (accept(".align")) {
        if (!std::has_single_bit(peek().bits) || peek().bits > 65536)
          unexpected("an alignment: a power of two up to 65536");
        const uint32_t alignment = parse_count();
        if (!is_pointer) variable.alignment = alignment;
      } else if (accept(".ptr")) {
        is_pointer = true;
      } else if (is_pointer && at_declaration()) {
        lexer_.next();
      } else if (accept(".attribute")) {
        skip_past(")");
      } else if (variable.space != Space::generic &&
                 (peek().text == ".v2" || peek().text == ".v4")) {
        elements = lexer_.next().text[2] - '0';
      } else {
        variable.type = type_named(peek().text.substr(1));
        if (variable.type == Type::none) unexpected("a type");
        lexer_.next();
      }
    }
    variable.bytes = elements * bytes_of(variable.type);
    if (variable.type == Type::none || (variable.bytes == 0 && variable.space != Space::generic))
      unexpected("a type");
    variable.alignment = std::max<uint32_t>(variable.alignment, variable.bytes);
    return variable;
  }

  Variable parse_declarator(Variable variable) {
    variable.name = expect(Kind::word, "a name").text;
    if (variable.space == Space::generic) {
      if (accept("<")) {
        variable.family_size = parse_count();
        expect(">");
      }
      return variable;
    }
    bool unsized = false;
    while (accept("[")) {
      unsized = peek().text == "]";
      variable.bytes *= unsized ? 0 : parse_count();
      if (variable.bytes > max_variable_bytes)
        refuse_ptx(variable.line, "a variable may hold at most 1 GiB");
      expect("]");
    }
    if (accept("=")) {
      flatten(parse_term(0), variable.initializer);
      const uint64_t bytes = variable.initializer.size() * bytes_of(variable.type);
      if (unsized) variable.bytes = bytes;
      if (bytes > variable.bytes) refuse_ptx(variable.line, "the initializer is too long");
    }
    return variable;
  }

  static void flatten(Term term, std::vector<Term>& terms) {
    if (term.kind != Term::Kind::vector) return terms.push_back(std::move(term));
    for (Term& part : term.parts) flatten(std::move(part), terms);
  }

  std::vector<Variable> parse_declaration() {
    const Variable type = parse_variable_type();
    std::vector<Variable> variables;
    do variables.push_back(parse_declarator(type));
    while (accept(","));
    expect(";");
    return variables;
  }

  static void declare(NameScope& scope, const Variable& variable) {
    auto& names = variable.family_size > 0 ? scope.families : scope.variables;
    if (!names.emplace(variable.name, variable).second)
      refuse_ptx(variable.line, "'" + printable(variable.name) + "' is declared twice");
  }

  std::vector<std::string_view> parse_parameters(Function& function) {
    std::vector<std::string_view> names;
    if (!accept("(") || accept(")")) return names;
    do {
      if (peek().text != ".param" && (function.is_entry || peek().text != ".reg"))
        unexpected("'.param'");
      const Variable variable = parse_declarator(parse_variable_type());
      if (variable.family_size > 0) unexpected("one name for each parameter");
      declare(function.scopes[0], variable);
      names.push_back(variable.name);
    } while (accept(","));
    expect(")");
    return names;
  }

  std::array<uint32_t, 3> parse_extents() {
    std::array<uint32_t, 3> extents{parse_count(), 1, 1};
    for (int axis = 1; axis < 3 && accept(","); ++axis) extents[axis] = parse_count();
    return extents;
  }

  void parse_bounds(LaunchBounds& bounds) {
    while (true) {
      if (accept(".reqntid")) {
        bounds.required_threads = parse_extents();
      } else if (accept(".maxntid")) {
        bounds.max_threads = parse_extents();
      } else if (accept(".reqnctapercluster")) {
        bounds.required_cluster = parse_extents();
      } else if (accept(".minnctapersm")) {
        bounds.min_blocks = parse_count();
      } else if (accept(".maxnreg")) {
        bounds.max_registers = parse_count();
      } else if (accept(".maxclusterrank")) {
        bounds.max_cluster_size = parse_count();
      } else if (accept(".maxnctapersm") || accept(".abi_preserve") ||
                 accept(".abi_preserve_control")) {
        parse_count();
      } else if (accept(".pragma")) {
        skip_past(";");
      } else if (!accept(".explicitcluster") && !accept(".noreturn")) {
        return;
      }
    }
  }

  void parse_function() {
    Function function{.line = peek().line};
    function.is_entry = lexer_.next().text == ".entry";
    function.scopes.emplace_back();
    if (!function.is_entry) function.results = parse_parameters(function);
    function.name = expect(Kind::word, "the function's name").text;
    function.parameters = parse_parameters(function);
    parse_bounds(function.bounds);
    if (!accept(";")) {
      expect("{");
      function.has_body = true;
      location_ = 0;
      parse_scope(function, 0, 0);
    }
    Function& known = module_.functions[function.name];
    if (known.has_body && function.has_body)
      refuse_ptx(function.line, "'" + printable(function.name) + "' is defined twice");
    if (!known.has_body) known = std::move(function);
  }

  void parse_scope(Function& function, uint32_t scope, int depth) {
    check_nesting(depth);
    while (!accept("}")) {
      if (accept("{")) {
        function.scopes.push_back({.parent = scope});
        parse_scope(function, function.scopes.size() - 1, depth + 1);
      } else if (at_declaration()) {
        for (const Variable& variable : parse_declaration())
          declare(function.scopes[scope], variable);
      } else if (accept(".loc")) {
        parse_location();
      } else if (accept(".file")) {
        parse_file();
      } else if (accept(".pragma")) {
        skip_past(";");
      } else if (!accept(";")) {
        parse_statement(function, scope);
      }
    }
  }

  void parse_statement(Function& function, uint32_t scope) {
    Statement statement{.line = peek().line, .location = location_, .scope = scope};
    if (accept("@")) {
      statement.guard_negated = accept("!");
      statement.guard = expect(Kind::word, "a predicate").text;
    }
    statement.mnemonic = expect(Kind::word, "an instruction or '}'").text;
    if (statement.guard.empty() && accept(":")) {
      NameScope& names = function.scopes[scope];
      if (accept(".branchtargets")) {
        names.branch_targets[statement.mnemonic] = parse_terms(";", 0);
      } else if (accept(".callprototype") || accept(".calltargets")) {
        skip_past(";");
      } else if (!names.labels.emplace(statement.mnemonic, function.statements.size()).second) {
        refuse_ptx(statement.line, "label '" + printable(statement.mnemonic) + "' is used twice");
      }
      return;
    }
    statement.terms = parse_terms(";", 0);
    function.statements.push_back(std::move(statement));
  }

  std::vector<Term> parse_terms(std::string_view closer, int depth) {
    std::vector<Term> terms;
    if (accept(closer)) return terms;
    terms.reserve(4);
    do terms.push_back(parse_term(depth + 1));
    while (accept(","));
    expect(closer);
    return terms;
  }

  Term parse_term(int depth) {
    Term term = parse_product(depth);
    while (peek().text == "+" || peek().text == "-") {
      const bool minus = lexer_.next().text == "-";
      const Term offset = parse_product(depth);
      if (offset.kind != Term::Kind::integer || term.kind > Term::Kind::integer)
        refuse_ptx(peek().line, "only an integer can be added, to a name or an integer");
      term.bits += minus ? 0 - offset.bits : offset.bits;
    }
    if (!accept("|")) return term;
    return {.kind = Term::Kind::pair, .parts = {term, parse_primary(depth)}};
  }

  Term parse_product(int depth) {
    Term term = parse_primary(depth);
    while (term.kind == Term::Kind::integer && accept("*"))
      term.bits *= expect(Kind::integer, "a number").bits;
    return term;
  }

  Term parse_primary(int depth) {
    check_nesting(depth);
    if (accept("[")) return {.kind = Term::Kind::address, .parts = parse_terms("]", depth)};
    if (accept("{")) return {.kind = Term::Kind::vector, .parts = parse_terms("}", depth)};
    if (accept("(")) return {.kind = Term::Kind::list, .parts = parse_terms(")", depth)};
    if (accept("!")) {
      if (peek().kind == Kind::integer) return {.bits = lexer_.next().bits == 0};
      return {.kind = Term::Kind::name, .negated = true, .name = expect(Kind::word, "a name").text};
    }
    if (peek().kind == Kind::word) {
      Term term{.kind = Term::Kind::name, .name = lexer_.next().text};
      if (term.name == "WARP_SZ") return {.bits = warp_size};
      if (term.name == "generic" && accept("(")) {
        term.name = expect(Kind::word, "a name").text;
        term.generic = true;
        expect(")");
      }
      return term;
    }
    const bool minus = accept("-");
    if (peek().kind == Kind::single)
      return {.kind = Term::Kind::single, .bits = lexer_.next().bits ^ (Word{minus} << 31)};
    if (peek().kind == Kind::real)
      return {.kind = Term::Kind::real, .bits = lexer_.next().bits ^ (Word{minus} << 63)};
    const Word bits = expect(Kind::integer, "an operand").bits;
    if (bits != 0 && accept("(")) {  // 0xFF00(name) is one byte of an address.
      Term term = parse_term(depth + 1);
      term.shift = std::countr_zero(bits);
      expect(")");
      return term;
    }
    return {.bits = minus ? 0 - bits : bits};
  }

  Lexer lexer_;
  Module module_;
  uint32_t location_ = 0;
  std::map<Position, uint32_t> latest_at_;
};

}  // namespace

Module parse_ptx(std::string_view text) {
  if (text.size() > max_text_bytes) throw Error("the simulator takes at most 256 MiB of PTX");
  return Parser(text).parse();
}

}  // namespace kiln::sim
