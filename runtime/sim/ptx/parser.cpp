#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

#include "runtime/error.h"
#include "runtime/sim/ptx/term_parser.h"
#include "runtime/sim/ptx/vector_registers.h"

namespace kiln::sim {
namespace {

constexpr size_t max_text_bytes = size_t{256} << 20;
constexpr uint64_t max_variable_bytes = uint64_t{1} << 30;
constexpr size_t max_made_names = 1 << 18, max_made_name_bytes = 1024;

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

class Parser : TermParser {
 public:
  explicit Parser(std::string_view text) : TermParser(text) {}

  Module parse() {
    if (!accept(".version")) unexpected("'.version', which begins a PTX file");
    expect(Kind::real, "a version");
    while (peek().kind != Kind::end) parse_top_level();
    if (module_.target.empty()) refuse_ptx(peek().line, "the file has no .target");
    module_.notes = std::move(lexer_.notes);
    return std::move(module_);
  }

 private:
  void parse_target() {
    module_.target_line = peek().line;
    module_.target = expect(Kind::word, "a target").text;
    if (constexpr std::string_view synonym = "compute_"; module_.target.starts_with(synonym))
      module_.target =
          module_.keep("sm_" + std::string(module_.target.substr(synonym.size())), peek().line);
    while (accept(",")) expect(Kind::word, "a target option");
  }

  void parse_alias() {
    const Token alias = expect(Kind::word, "a function's name");
    expect(",");
    const auto declared = module_.functions.find(alias.text),
               defined = module_.functions.find(expect(Kind::word, "a function's name").text);
    expect(";");
    if (declared == module_.functions.end() || declared->second.has_body ||
        defined == module_.functions.end())
      refuse_ptx(alias.line, ".alias takes two declared functions, the first without a body");
    declared->second.alias_of = defined->first;
  }

  /// Such as `.attribute(.managed)` or `.attribute(.unified(1, 2))`, which change nothing here.
  bool accept_attribute() {
    if (!accept(".attribute")) return false;
    expect("(");
    for (int open = 1; open > 0; lexer_.next()) {
      if (peek().kind == Kind::end) expect(")");
      open += (peek().text == "(") - (peek().text == ")");
    }
    return true;
  }

  void parse_top_level() {
    if (accept(".target")) {
      parse_target();
    } else if (accept(".alias")) {
      parse_alias();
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

  bool at_declaration() const { return at_space() || peek().text == ".align"; }

  bool at_space() const {
    const std::string_view text = peek().text;
    return text == ".reg" || text == ".param" || text == ".local" || text == ".shared" ||
           text == ".global" || text == ".const";
  }

  uint32_t parse_alignment() {
    if (!std::has_single_bit(peek().bits) || peek().bits > 65536)
      unexpected("an alignment: a power of two up to 65536");
    return parse_count();
  }

  /// Everything before the name.
  Variable parse_variable_type() {
    Variable variable{.line = peek().line};
    if (accept(".align")) variable.alignment = parse_alignment();
    if (!at_space()) unexpected("a declaration");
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
        const uint32_t alignment = parse_alignment();
        if (!is_pointer) variable.alignment = alignment;
      } else if (accept(".ptr")) {
        is_pointer = true;
      } else if (is_pointer && at_space()) {
        lexer_.next();
      } else if (peek().text == ".v2" || peek().text == ".v4") {
        elements = lexer_.next().text[2] - '0';
      } else if (accept(".texref") || accept(".samplerref") || accept(".surfref")) {
        variable.type = Type::b64;  // A handle. Only the instructions that use one are refused.
      } else if (!accept_attribute()) {
        variable.type = type_named(peek().text.substr(1));
        if (variable.type == Type::none) unexpected("a type");
        lexer_.next();
      }
    }
    variable.bytes = variable.element_bytes = elements * bytes_of(variable.type);
    if (variable.type == Type::none || (variable.bytes == 0 && variable.space != Space::generic))
      unexpected("a type");
    variable.alignment = std::max<uint32_t>(variable.alignment, variable.bytes);
    if (variable.space == Space::generic && elements > 1) variable.components.resize(elements);
    return variable;
  }

  Variable parse_declarator(Variable variable) {
    variable.name = expect(Kind::word, "a name").text;
    if (accept("<")) {
      variable.family_size = parse_count();
      expect(">");
      return variable;
    }
    if (variable.space == Space::generic) return variable;
    const auto grow = [&](uint64_t factor) {
      if ((variable.bytes *= factor) > max_variable_bytes)
        refuse_ptx(variable.line, "a variable may hold at most 1 GiB");
    };
    bool unsized = false;
    while (accept("[")) {
      if (peek().text == "]")
        unsized = true;
      else
        grow(parse_count());
      expect("]");
    }
    const Term values = accept("=") ? parse_initializer() : Term{.kind = Term::Kind::vector};
    if (unsized) grow(values.parts.size());
    flatten(values, variable.initializer);
    if (variable.initializer.size() * bytes_of(variable.type) > variable.bytes)
      refuse_ptx(variable.line, "the initializer is too long");
    return variable;
  }

  /// The fields of a texture or a sampler, as in `{filter_mode = nearest}`, are dropped.
  Term parse_initializer() {
    Lexer ahead = lexer_.look_ahead();
    if (ahead.next().text != "{" || ahead.next().kind != Kind::word || ahead.next().text != "=")
      return parse_term(0);
    skip_past("}");
    return {.kind = Term::Kind::vector};
  }

  /// Like ptxas, this does not pad the rows that are short.
  static void flatten(const Term& term, std::vector<Term>& terms) {
    if (term.kind != Term::Kind::vector) return terms.push_back(term);
    for (const Term& part : term.parts) flatten(part, terms);
  }

  std::vector<Variable> parse_declaration() {
    const Variable type = parse_variable_type();
    std::vector<Variable> variables;
    do {
      Variable variable = parse_declarator(type);
      // Only a family of plain registers stays one.
      const bool is_plain = variable.space == Space::generic && variable.components.empty();
      const uint32_t members = is_plain ? 0 : std::exchange(variable.family_size, 0);
      for (const std::string_view name : numbered(variable.name, members))
        variables.emplace_back(variable).name = name;
      if (members == 0) variables.push_back(std::move(variable));
    } while (accept(","));
    expect(";");
    return variables;
  }

  std::vector<std::string_view> numbered(std::string_view stem, uint32_t count) {
    std::vector<std::string_view> names;
    while (names.size() < count)
      names.push_back(module_.keep(std::string(stem) + std::to_string(names.size()), peek().line));
    return names;
  }

  /// Returns the names that hold its value: its own, or those of its components.
  std::vector<std::string_view> declare(Function& function, uint32_t scope, Variable variable) {
    const std::string_view name = variable.name;
    for (size_t i = 0; i < variable.components.size(); ++i) {
      variable.components[i] =
          module_.keep(std::string(name) + component_suffixes[i], variable.line);
      declare(function, scope,
              {.name = variable.components[i], .type = variable.type, .line = variable.line});
      function.has_vector_registers = true;
    }
    if (variable.space == Space::global || variable.space == Space::constant) {
      // Its data is the module's, under a name that no other variable can have.
      variable.name = module_.keep(
          std::string(name) + "#" + std::to_string(module_.made_names.size()), variable.line);
      module_.variables[variable.name] = variable;
    }
    NameScope& names = function.scopes[scope];
    if (!(variable.family_size > 0 ? names.families : names.variables)
             .emplace(name, variable)
             .second)
      refuse_ptx(variable.line, "'" + printable(name) + "' is declared twice");
    return variable.components.empty() ? std::vector{name} : variable.components;
  }

  std::vector<std::string_view> parse_parameters(Function& function) {
    std::vector<std::string_view> names;
    if (!accept("(") || accept(")")) return names;
    do {
      accept(".hidden");  // cuTile's tensor maps. Here they are given like any parameter.
      const Variable variable = parse_declarator(parse_variable_type());
      if (variable.space != Space::param && (function.is_entry || variable.space != Space::generic))
        refuse_ptx(variable.line, "a parameter must be declared with .param");
      if (variable.family_size > 0) unexpected("one name for each parameter");
      for (const std::string_view name : declare(function, 0, variable)) names.push_back(name);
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
      } else if (accept(".blocksareclusters")) {
        bounds.grid_counts_clusters = true;
      } else if (accept(".maxnctapersm") || accept(".local_maxnreg") || accept(".abi_preserve") ||
                 accept(".abi_preserve_control")) {
        parse_count();
      } else if (accept(".pragma")) {
        skip_past(";");
      } else if (!accept(".explicitcluster") && !accept(".noreturn")) {
        return;
      }
    }
  }

  void parse_function(bool may_have_body = true) {
    Function function{.line = peek().line};
    function.is_entry = lexer_.next().text == ".entry";
    function.scopes.emplace_back();
    accept_attribute();
    if (!function.is_entry) function.results = parse_parameters(function);
    function.name = expect(Kind::word, "the function's name").text;
    function.parameters = parse_parameters(function);
    parse_bounds(function.bounds);
    if (!accept(";")) {
      expect(may_have_body ? "{" : ";");
      function.has_body = true;
      location_ = 0;
      parse_scope(function, 0, 0);
    }
    Function& known = module_.functions[function.name];
    if (known.has_body && function.has_body)
      refuse_ptx(function.line, "'" + printable(function.name) + "' is defined twice");
    if (!known.has_body && known.alias_of.empty()) known = std::move(function);
  }

  void parse_scope(Function& function, uint32_t scope, int depth) {
    check_nesting(depth);
    while (!accept("}")) {
      if (accept("{")) {
        function.scopes.push_back({.parent = scope});
        parse_scope(function, function.scopes.size() - 1, depth + 1);
      } else if (at_declaration()) {
        for (Variable& variable : parse_declaration())
          declare(function, scope, std::move(variable));
      } else if (accept(".extern") || peek().text == ".func") {
        if (peek().text != ".func") unexpected("'.func'");
        parse_function(false);
      } else if (accept(".target")) {
        parse_target();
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
        names.branch_targets[statement.mnemonic] = parse_labels();
      } else if (accept(".callprototype") || accept(".calltargets")) {
        skip_past(";");
      } else if (!names.labels.emplace(statement.mnemonic, function.statements.size()).second) {
        refuse_ptx(statement.line, "label '" + printable(statement.mnemonic) + "' is used twice");
      }
      return;
    }
    if (peek().kind == Kind::directive) {  // There may be blanks before a modifier.
      std::string joined(statement.mnemonic);
      while (peek().kind == Kind::directive) joined += lexer_.next().text;
      statement.mnemonic = module_.keep(std::move(joined), statement.line);
    }
    statement.terms = parse_terms(";", 0, statement.mnemonic.starts_with("call"));
    expand_vector_registers(module_, function, statement);
    function.statements.push_back(std::move(statement));
  }

  std::vector<Term> parse_labels() {
    std::vector<Term> labels;
    do {
      std::vector names{expect(Kind::word, "a label").text};
      if (accept("<")) {
        names = numbered(names[0], parse_count());
        expect(">");
      }
      for (const std::string_view name : names)
        labels.push_back({.kind = Term::Kind::name, .name = name});
    } while (accept(","));
    expect(";");
    return labels;
  }

  uint32_t location_ = 0;
  std::map<Position, uint32_t> latest_at_;
};

}  // namespace

std::string_view Module::keep(std::string name, uint32_t line) {
  if (made_names.size() == max_made_names || name.size() > max_made_name_bytes)
    refuse_ptx(line, "a file may imply at most 262144 names, of up to 1024 letters");
  return made_names.emplace_back(std::move(name));
}

Module parse_ptx(std::string_view text) {
  if (text.size() > max_text_bytes) throw Error("the simulator takes at most 256 MiB of PTX");
  return Parser(text).parse();
}

}  // namespace kiln::sim
