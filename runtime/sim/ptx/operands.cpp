// The decoder's operands: names, their rows and their addresses.
#include <algorithm>
#include <charconv>

#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {
namespace {

constexpr uint32_t max_static_shared_bytes = 227 << 10;
// Unmapped bytes follow the first few shared variables, so that running off the end of one is
// caught. A gap keeps every alignment, and all of them fit in the 18 bits of a wgmma descriptor.
constexpr uint32_t shared_gap = 1024;
constexpr size_t max_shared_gaps = 24;

Word static_shared_address(const Warp& warp, int, uint32_t offset) {
  return (warp.block->rank << rank_shift) + offset;
}

Word dynamic_shared_address(const Warp& warp, int lane, uint32_t offset) {
  return static_shared_address(warp, lane, warp.launch->program.dynamic_shared_start + offset);
}

Step read_clock(Warp& warp, const Instruction& in, Lanes lanes) {
  warp.clock_reads += 64;
  for (const int lane : each(lanes)) warp.row(in, 0)[lane] = warp.steps + warp.clock_reads;
  return Step::next;
}

Step add_rows(Warp& warp, const Instruction& in, Lanes lanes) {
  return lanewise([](Arguments x) { return x.a + x.b; })(warp, in, lanes);
}

}  // namespace

const Term& Decoder::operator[](size_t index) const {
  if (index >= size()) refuse("too few operands");
  return statement_->terms[index];
}

void Decoder::expect_operands(size_t least, size_t most) const {
  if (size() < least || size() > most)
    refuse("takes " + std::to_string(least) + (most > least ? " to " + std::to_string(most) : "") +
           " operands, not " + std::to_string(size()));
}

std::span<const Term> Decoder::elements(const Term& term) {
  return term.kind == Term::Kind::vector ? std::span(term.parts) : std::span(&term, 1);
}

Word Decoder::immediate(const Term& term) const {
  if (term.kind != Term::Kind::integer) refuse("expected an integer constant");
  return term.bits;
}

Decoder::Named Decoder::lookup(std::string_view name) const {
  const size_t stem = name.find_last_not_of("0123456789") + 1;
  for (uint32_t index = statement_->scope;; index = function_->scopes[index].parent) {
    const NameScope& scope = function_->scopes[index];
    if (const auto found = scope.variables.find(name); found != scope.variables.end())
      return {&found->second};
    if (const auto family = scope.families.find(name.substr(0, stem));
        family != scope.families.end()) {
      uint32_t member = UINT32_MAX;
      std::from_chars(name.data() + stem, name.data() + name.size(), member);
      if (member < family->second.family_size) return {&family->second, member};
    }
    if (index == 0) break;
  }
  const auto found = module_.variables.find(name);
  return {found == module_.variables.end() ? nullptr : &found->second};
}

uint32_t Decoder::register_row(Named named) {
  const auto [known, added] = registers_.try_emplace({named.variable, named.index}, program.rows);
  if (added) program.rows += named.variable->type == Type::b128 ? 2 : 1;
  return known->second;
}

uint32_t Decoder::constant_row(Word value) {
  const auto [known, added] = constants_.try_emplace(value, program.rows);
  if (added) program.constants.emplace_back(new_row(), value);
  return known->second;
}

uint32_t Decoder::special_row(std::string_view name) {
  if (name == "%clock" || name == "%clock64" || name == "%globaltimer" || name == "%globaltimer_lo")
    return emit_helper(read_clock, {0});
  if (const auto known = specials_.find(name); known != specials_.end()) return known->second;
  SpecialRow special = special_register(name);
  if (special.value == nullptr) refuse("'" + printable(name) + "' is not declared");
  if (name == "%envreg1" || name == "%envreg2") program.syncs_grid = true;
  if (name == "%reserved_smem_offset_1") program.uses_scratch = true;
  if (name.find("cluster") != std::string_view::npos) require_sm(90);
  special.row = specials_[name] = new_row();
  program.specials.push_back(special);
  return special.row;
}

uint32_t Decoder::local_offset(const Variable& variable) {
  const uint64_t offset = round_up(program.local_bytes, variable.alignment);
  const auto [known, added] = offsets_.try_emplace(&variable, offset);
  if (!added) return known->second;
  if (offset + variable.bytes > max_local_bytes)
    refuse("a thread may have at most 512 KiB of local memory");
  program.local_bytes = offset + variable.bytes;
  return offset;
}

uint32_t Decoder::shared_offset(const Variable& variable) {
  uint32_t& end = program.dynamic_shared_start;
  const uint64_t offset = round_up(end, variable.alignment);
  const auto [known, added] = offsets_.try_emplace(&variable, offset);
  if (!added) return known->second;
  const uint64_t total = program.static_shared_bytes + (offset - end) + variable.bytes;
  if (total > max_static_shared_bytes) refuse("the shared variables take more than 227 KiB");
  program.static_shared_bytes = total;
  program.shared_variables.push_back(
      {std::string(variable.name), offset, variable.bytes, variable.type});
  end = offset + variable.bytes +
        (program.shared_variables.size() <= max_shared_gaps ? shared_gap : 0);
  return offset;
}

Space Decoder::home_of(const Variable& variable) const {
  if (variable.space != Space::param) return variable.space;
  // The parameters of calls live in the thread's local memory.
  const auto& outermost = function_->scopes[0].variables;
  const auto found = outermost.find(variable.name);
  const auto& names = function_->parameters;
  const bool of_entry = function_->is_entry && found != outermost.end() &&
                        &found->second == &variable &&
                        std::find(names.begin(), names.end(), variable.name) != names.end();
  return of_entry ? Space::param : Space::local;
}

Space Decoder::space_of(const Term& term) {
  const Variable* variable = term.name.empty() ? nullptr : lookup(term.name).variable;
  return variable == nullptr ? Space::generic : home_of(*variable);
}

bool Decoder::is_predicate(const Term& term) const {
  const Variable* variable = term.kind == Term::Kind::name ? lookup(term.name).variable : nullptr;
  return variable != nullptr && variable->type == Type::pred;
}

uint32_t Decoder::variable_row(const Variable& variable, Word offset) {
  switch (home_of(variable)) {
    case Space::param: return constant_row(offsets_.at(&variable) + offset);
    case Space::local:
      if (variable.space == Space::param || function_->is_entry)
        return constant_row(local_offset(variable) + offset);
      // The prologue has put its address in a register.
      if (offset == 0) return register_row({&variable});
      return emit_helper(add_rows, {register_row({&variable}), constant_row(offset)});
    case Space::shared: {
      if (variable.is_extern) {
        dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
        program.dynamic_shared_name = variable.name;
      }
      const uint32_t argument = offset + (variable.is_extern ? 0 : shared_offset(variable));
      const auto [known, added] =
          shared_rows_.try_emplace(Word{argument} * 2 + variable.is_extern, program.rows);
      if (added)
        program.specials.push_back(
            {new_row(), variable.is_extern ? dynamic_shared_address : static_shared_address,
             argument});
      return known->second;
    }
    default: {
      const ModuleData& data = *program.data;
      const Symbol* symbol = find_symbol(
          variable.space == Space::global ? data.globals : data.constants, variable.name);
      if (symbol == nullptr)
        refuse("'" + printable(variable.name) + "' is not defined in the file");
      return constant_row(symbol->offset + offset);
    }
  }
}

uint32_t Decoder::element_row(const Term& element) {
  const Variable* array = lookup(element.name).variable;
  if (array == nullptr || array->space == Space::generic)
    refuse("'" + printable(element.name) + "' is not an array");
  const Term& index = element.parts[0];
  if (index.kind == Term::Kind::integer)
    return variable_row(*array, index.bits * array->element_bytes);
  // No array is long enough for the index to need more than 32 bits.
  return emit_helper(lanewise([](Arguments x) { return x.a + sign_extend(x.b, 32) * x.c; }),
                     {variable_row(*array, 0), row_of(index), constant_row(array->element_bytes)});
}

uint32_t Decoder::row_of(const Term& term, Type type) {
  if (term.kind == Term::Kind::element && type != Type::b128) return element_row(term);
  if (term.kind == Term::Kind::vector && term.parts.size() == 1) return row_of(term.parts[0], type);
  if (term.kind != Term::Kind::name) {
    if (type == Type::b128) refuse("expected a .b128 register");
    return constant_row(literal_bits(term, type, statement_->line));
  }
  const Named named = lookup(term.name);
  if (type == Type::b128 && (named.variable == nullptr || named.variable->type != Type::b128 ||
                             named.variable->space != Space::generic || term.negated))
    refuse("expected a .b128 register");
  if (named.variable == nullptr) {
    if (module_.functions.contains(term.name)) return constant_row(need_function(term.name));
    const uint32_t row = special_row(term.name);
    return term.bits == 0 ? row : emit_helper(add_rows, {row, constant_row(term.bits)});
  }
  if (named.variable->space != Space::generic) return variable_row(*named.variable, term.bits);
  const uint32_t row = register_row(named);
  if (term.bits != 0) return emit_helper(add_rows, {row, constant_row(term.bits)});
  return term.negated ? emit_helper(lanewise([](Arguments x) { return ~x.a; }), {row}) : row;
}

void Decoder::output_row(uint32_t row) {
  pending_.push_back({row});
  ++in.outputs;
}

void Decoder::output(const Term& term) {
  if (term.kind == Term::Kind::vector && term.parts.size() == 1) return output(term.parts[0]);
  if (term.kind != Term::Kind::name || term.negated || term.bits != 0)
    refuse("the result must be a register");
  const Named named = lookup(term.name);
  if (named.variable == nullptr && term.name == "_") return output_row(0);
  if (named.variable == nullptr || named.variable->space != Space::generic)
    refuse("'" + printable(term.name) + "' is not a declared register");
  output_row(register_row(named));
}

void Decoder::output_pair(const Term& term) {
  if (term.kind == Term::Kind::pair) {
    output(term.parts[0]);
    output(term.parts[1]);
  } else {
    output(term);
    output_row(0);
  }
}

void Decoder::outputs(const Term& term, size_t count) {
  if (elements(term).size() != count) refuse("expected " + std::to_string(count) + " results");
  for (const Term& element : elements(term)) output(element);
}

void Decoder::input(const Term& term, Type type) { input_row(row_of(term, type)); }

void Decoder::inputs(const Term& term, size_t count, Type type) {
  if (elements(term).size() != count)
    refuse("expected a vector of " + std::to_string(count) + " values");
  for (const Term& element : elements(term)) input(element, type);
}

void Decoder::constant(Word value) { input_row(constant_row(value)); }

void Decoder::simple(size_t count) {
  expect_operands(count + 1);
  output((*this)[0]);
  for (size_t i = 1; i <= count; ++i) input((*this)[i], in.type);
}

Space Decoder::address(const Term& term, Space space) {
  const bool is_element = term.kind == Term::Kind::element;
  if (!is_element && (term.kind != Term::Kind::address || term.parts.empty() ||
                      term.parts[0].kind > Term::Kind::integer))
    refuse("expected an address in brackets");
  const Term& base = is_element ? term : term.parts[0];
  if (base.kind == Term::Kind::integer) {
    constant(base.bits);
    return space;
  }
  if (sign_extend(base.bits, 32) != static_cast<int64_t>(base.bits))
    refuse("an address's offset must fit in 32 bits");
  const Space home = space_of(base);
  if (home == Space::generic || space == home ||
      (space == Space::cluster && home == Space::shared)) {
    pending_.push_back({is_element
                            ? element_row(base)
                            : row_of({.kind = Term::Kind::name, .name = base.name}, Type::b64),
                        static_cast<int32_t>(base.bits)});
    return space;
  }
  if (space != Space::generic && !(space == Space::param && home == Space::local))
    refuse("'" + printable(base.name) + "' is in another state space");
  return address(term, home);
}

}  // namespace kiln::sim
