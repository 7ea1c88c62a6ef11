#include <algorithm>
#include <cstring>
#include <sstream>

#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {
namespace {

constexpr uint64_t max_global_bytes = uint64_t{1} << 30;
constexpr uint64_t max_constant_bytes = 65536;
constexpr uint64_t global_gap = 256;  // So that running off one variable does not reach the next.

Word initial_value(const Module& module, const ModuleData& data, const Variable& variable,
                   const Term& term) {
  if (term.kind != Term::Kind::name) return literal_bits(term, variable.type, variable.line);
  if (const Symbol* symbol = find_symbol(data.globals, term.name))
    return symbol->offset + term.bits;
  if (const Symbol* symbol = find_symbol(data.constants, term.name))
    return symbol->offset + term.bits + (term.generic ? window_of(Space::constant) : 0);
  if (module.functions.contains(term.name)) return function_address(module, term.name);
  refuse_ptx(variable.line, "'" + printable(term.name) + "' is not declared");
}

bool read_digits(const std::string& text, std::vector<SharedTensor::Digit>& digits) {
  std::istringstream in(text);
  SharedTensor::Digit digit;
  char separator = 0;
  while (in >> digit.axis >> separator >> digit.extent >> separator >> digit.stride) {
    if (digit.axis >= 16 || digit.extent == 0) return false;
    digits.push_back(digit);
    in >> separator;
  }
  return true;
}

std::string rest_of(std::istringstream& in) {
  std::string text;
  std::getline(in >> std::ws, text);
  return printable(text);
}

}  // namespace

const Symbol* find_symbol(const std::vector<Symbol>& symbols, std::string_view name) {
  const auto found = std::lower_bound(
      symbols.begin(), symbols.end(), name,
      [](const Symbol& symbol, std::string_view wanted) { return symbol.name < wanted; });
  return found != symbols.end() && found->name == name ? &*found : nullptr;
}

std::string_view defining_name(const Module& module, std::string_view function) {
  const std::string_view other = module.functions.at(function).alias_of;
  return other.empty() ? function : other;
}

Word function_address(const Module& module, std::string_view name) {
  return std::distance(module.functions.begin(),
                       module.functions.find(defining_name(module, name))) +
         1;
}

Word literal_bits(const Term& term, Type type, uint32_t line) {
  switch (term.kind) {
    case Term::Kind::integer: return type == Type::pred ? term.bits != 0 : term.bits;
    case Term::Kind::single:
      if (type != Type::f64) return term.bits;
      return std::bit_cast<Word>(double{std::bit_cast<float>(static_cast<uint32_t>(term.bits))});
    case Term::Kind::real:
      if (bits_of(type) == 64) return term.bits;
      return std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(term.bits)));
    default: refuse_ptx(line, "expected a register or a number");
  }
}

std::shared_ptr<ModuleData> make_module_data(const Module& module) {
  auto data = std::make_shared<ModuleData>();
  uint64_t global_end = 0, constant_end = 0, alignment = 16;
  for (const auto& [name, variable] : module.variables) {
    const bool global = variable.space == Space::global;
    if (variable.is_extern || (!global && variable.space != Space::constant)) continue;
    uint64_t& end = global ? global_end : constant_end;
    end = round_up(end, variable.alignment);
    (global ? data->globals : data->constants)
        .push_back({std::string(name), end, variable.bytes, variable.type});
    end += variable.bytes + (global ? global_gap : 0);
    alignment = std::max<uint64_t>(alignment, variable.alignment);
    if (global_end > max_global_bytes || constant_end > max_constant_bytes)
      refuse_ptx(variable.line, "a module may hold 1 GiB of .global and 64 KiB of .const data");
  }
  data->global_storage.resize(global_end + alignment);
  data->constant_storage.resize(constant_end);
  const uint64_t base =
      round_up(reinterpret_cast<uint64_t>(data->global_storage.data()), alignment);
  for (Symbol& symbol : data->globals) symbol.offset += base;

  const auto initialize = [&](const Symbol& symbol, uint8_t* bytes) {
    const Variable& variable = module.variables.at(symbol.name);
    for (const Term& term : variable.initializer) {
      Word value = initial_value(module, *data, variable, term);
      if (term.byte >= 0) value = value >> 8 * term.byte & 0xFF;
      std::memcpy(bytes, &value, std::min(bytes_of(variable.type), 8));
      bytes += bytes_of(variable.type);
    }
  };
  for (const Symbol& symbol : data->globals)
    initialize(symbol, reinterpret_cast<uint8_t*>(symbol.offset));
  for (const Symbol& symbol : data->constants)
    initialize(symbol, data->constant_storage.data() + symbol.offset);
  return data;
}

void read_notes(const Module& module, Program& program) {
  for (const std::string_view note : module.notes) {
    std::istringstream in{std::string(note)};
    std::string kind, entry, digits;
    if (!(in >> kind >> entry) || entry != program.entry) continue;
    if (Role role; kind == "kiln.role" && in >> role.first_warp >> role.warps) {
      role.name = rest_of(in);
      program.roles.push_back(role);
    }
    if (SharedTensor tensor; kind == "kiln.shared" &&
                             in >> tensor.offset >> tensor.bytes >> tensor.element_bytes >>
                                 tensor.swizzle >> digits >> tensor.line &&
                             tensor.element_bytes > 0 && read_digits(digits, tensor.digits)) {
      tensor.name = rest_of(in);
      program.shared_tensors.push_back(tensor);
    }
  }
}

}  // namespace kiln::sim
