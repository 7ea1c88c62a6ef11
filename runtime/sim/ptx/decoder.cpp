#include "runtime/sim/ptx/decoder.h"

#include <algorithm>
#include <charconv>

#include "runtime/error.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {
namespace {

constexpr uint32_t max_rows = 1 << 18;
constexpr uint32_t max_parameter_bytes = 32764;
constexpr size_t max_operands = 1024;
/// A handler may read this many operands, whatever its instruction has.
constexpr size_t operand_padding = 5;

std::string entry_names(const Module& module) {
  std::string names;
  for (const auto& [name, function] : module.functions)
    if (function.is_entry) names += (names.empty() ? "" : ", ") + std::string(name);
  return names.empty() ? "none" : printable(names, 600);
}

int sm_of(const Module& module) {
  int sm = 0;
  if (module.target.starts_with("sm_"))
    std::from_chars(module.target.data() + 3, module.target.data() + module.target.size(), sm);
  return sm;
}

}  // namespace

bool runs_on(const Module& module, const Card& card) {
  const int sm = sm_of(module);
  if (module.target.ends_with('a')) return sm == card.sm;
  return sm > 0 && sm <= card.sm && (!module.target.ends_with('f') || sm / 10 == card.sm / 10);
}

std::unique_ptr<Program> decode(const Module& module, std::string_view entry, const Card& card,
                                std::shared_ptr<ModuleData> data) {
  if (!runs_on(module, card))
    refuse_ptx(module.target_line, "code for " + printable(module.target) +
                                       " does not run on the simulated " +
                                       std::string(card.target));
  const auto found = module.functions.find(entry);
  if (found == module.functions.end() || !found->second.is_entry || !found->second.has_body)
    throw Error("the PTX has no entry '" + printable(entry) + "'; it has " + entry_names(module));

  auto program = std::make_unique<Program>();
  program->entry = entry;
  program->bounds = found->second.bounds;
  program->data = std::move(data);
  program->locations = module.locations;
  program->files = module.files;
  read_notes(module, *program);
  const bool specific = module.target.ends_with('a') || module.target.ends_with('f');
  Decoder(module, *program, sm_of(module), specific).decode_entry(found->second);
  return program;
}

Decoder::Decoder(const Module& module, Program& program, int sm, bool specific)
    : program(program), module_(module), sm_(sm), specific_(specific) {}

void Decoder::decode_entry(const Function& entry) {
  for (const std::string_view name : entry.parameters) {
    const Variable& variable = entry.scopes[0].variables.at(name);
    const uint64_t offset = round_up(program.parameter_bytes, variable.alignment);
    if (offset + variable.bytes > max_parameter_bytes)
      refuse_ptx(variable.line, "an entry's parameters may take at most 32764 bytes");
    offsets_[&variable] = offset;
    program.parameters.push_back({std::string(name), offset, variable.bytes, variable.type});
    program.parameter_bytes = offset + variable.bytes;
  }
  program.function_starts.resize(module_.functions.size());
  functions_.push_back(&entry);
  for (size_t next = 0; next < functions_.size();) decode_function(*functions_[next++]);
  finish();
}

void Decoder::decode_function(const Function& function) {
  function_ = &function;
  program.function_starts[function_address(module_, function.name) - 1] = program.code.size();
  Statement edge{.mnemonic = "ret", .line = function.line};
  statement_ = &edge;
  if (!function.is_entry) decode_prologue();

  std::vector<uint32_t> starts;
  for (const Statement& statement : function.statements) {
    starts.push_back(program.code.size());
    decode_statement(statement);
    edge.line = statement.line;
    edge.location = statement.location;
  }
  starts.push_back(program.code.size());
  decode_statement(edge);
  if (!function.is_entry) {
    program.frames.back().end_row = program.rows;
    program.frames.back().end_byte = program.local_bytes;
  }
  statement_ = nullptr;

  for (const Fixup& fixup : fixups_)
    program.code[fixup.instruction].target = starts[fixup.statement];
  fixups_.clear();
}

void Decoder::decode_statement(const Statement& statement) {
  statement_ = &statement;
  in = {};
  modifiers_.clear();
  std::string_view rest = statement.mnemonic;
  opcode = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(opcode.size()); !rest.empty();) {
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
    rest.remove_prefix(modifiers_.back().size() + 1);
  }
  if (!statement.guard.empty()) {
    const Named guard = lookup(statement.guard);
    if (guard.variable == nullptr || guard.variable->type != Type::pred)
      refuse("'" + printable(statement.guard) + "' is not a declared predicate");
    in.guard = register_row(guard);
    in.guard_negated = statement.guard_negated;
  }

  Decoder& d = *this;
  if (!(decode_move(d) || decode_memory(d) || decode_compare(d) || decode_convert(d) ||
        decode_control() || decode_atomic(d) || decode_collective(d) || decode_barrier(d) ||
        decode_mbarrier(d) || decode_copy(d) || decode_tensor_map(d) || decode_matrix(d) ||
        decode_mma(d) || decode_wmma(d) || decode_wgmma(d) || decode_tensor_memory(d) ||
        decode_launch_control(d) || decode_video(d) ||
        (is_float(next_type()) ? decode_float(d) : decode_integer(d))))
    refuse_ptx(statement.line, "unknown instruction '" + printable(statement.mnemonic) + "'");
  if (!modifiers_.empty()) refuse("unknown modifier '." + printable(modifiers_[0]) + "'");
  if (program.rows > max_rows) refuse("a kernel may use at most 262144 registers and constants");
}

void Decoder::finish() {
  program.dynamic_shared_start = round_up(program.dynamic_shared_start, dynamic_alignment_);
  program.local_bytes = round_up(program.local_bytes, 16);
  program.operands.resize(program.operands.size() + operand_padding);
  program.operands.shrink_to_fit();
  program.code.shrink_to_fit();
  for (size_t i = 0; i < program.code.size(); ++i)
    program.code[i].operands = &program.operands[first_operands_[i]];
  mark_atomic_idioms(program);
  if (program.uses_wgmma) mark_wgmma_registers(program);
}

void Decoder::append(const Instruction& instruction, std::span<const Operand> operands) {
  if (operands.size() > max_operands) refuse("too many operands");
  first_operands_.push_back(program.operands.size());
  program.operands.insert(program.operands.end(), operands.begin(), operands.end());
  program.code.push_back(instruction);
  program.code.back().inputs = operands.size() - instruction.outputs;
  const auto [known, added] = mnemonics_.try_emplace(statement_->mnemonic, mnemonics_.size());
  if (added) program.mnemonics.push_back(printable(statement_->mnemonic, 120));
  program.sources.push_back({statement_->line, statement_->location, known->second});
}

void Decoder::emit(Handler handler) {
  in.run = handler;
  append(in, pending_);
  pending_.clear();
  in.outputs = 0;
}

uint32_t Decoder::emit_helper(Handler handler, std::initializer_list<uint32_t> inputs) {
  std::vector<Operand> operands{{new_row()}};
  for (const uint32_t row : inputs) operands.push_back({row});
  append({.run = handler, .outputs = 1}, operands);
  return operands[0].row;
}

void Decoder::refuse(const std::string& reason) const {
  refuse_ptx(statement_->line, printable(statement_->mnemonic, 120) + ": " + reason);
}

void Decoder::require_sm(int least) const {
  if (sm_ < least)
    refuse("needs sm_" + std::to_string(least) + " or later, but the target is " +
           printable(module_.target));
}

void Decoder::require_specific(std::initializer_list<int> targets) const {
  std::string names;
  for (const int target : targets) {
    if (specific_ && target == sm_) return;
    names += (names.empty() ? "sm_" : " or sm_") + std::to_string(target) + "a";
  }
  refuse("needs " + names + ", but the target is " + printable(module_.target));
}

void Decoder::require_target(std::string_view target) const {
  if (module_.target != target)
    refuse("needs " + std::string(target) + ", but the target is " + printable(module_.target));
}

bool Decoder::has(std::string_view modifier) const {
  return std::find(modifiers_.begin(), modifiers_.end(), modifier) != modifiers_.end();
}

bool Decoder::take(std::string_view modifier) { return take_one_of({modifier}) == 0; }

void Decoder::require(std::string_view modifier) { require_one_of({modifier}); }

int Decoder::take_one_of(std::initializer_list<std::string_view> choices) {
  const auto found =
      std::find_first_of(modifiers_.begin(), modifiers_.end(), choices.begin(), choices.end());
  if (found == modifiers_.end()) return -1;
  const int index = std::find(choices.begin(), choices.end(), *found) - choices.begin();
  modifiers_.erase(found);
  return index;
}

int Decoder::require_one_of(std::initializer_list<std::string_view> choices) {
  const int index = take_one_of(choices);
  if (index >= 0) return index;
  std::string names;
  for (const std::string_view choice : choices)
    names += (names.empty() ? "." : " or .") + std::string(choice);
  refuse("expected " + names);
}

Type Decoder::next_type() const {
  for (const std::string_view modifier : modifiers_)
    if (const Type type = type_named(modifier); type != Type::none) return type;
  return Type::none;
}

Type Decoder::type() {
  const Type found = next_type();
  if (found == Type::none) refuse("a type is missing or unknown");
  take(type_names[static_cast<int>(found)]);
  return found;
}

Type Decoder::type(std::initializer_list<Type> allowed) {
  const Type found = type();
  if (std::find(allowed.begin(), allowed.end(), found) == allowed.end())
    refuse("does not take type ." + std::string(type_names[static_cast<int>(found)]));
  return found;
}

std::array<int, 3> Decoder::shape() {
  for (const std::string_view modifier : modifiers_) {
    std::array<int, 3> extents{};
    const char* at = modifier.data();
    const char* end = at + modifier.size();
    for (int axis = 0; axis < 3 && at < end && *at == "mnk"[axis]; ++axis)
      at = std::from_chars(at + 1, end, extents[axis]).ptr;
    const auto plausible = [](int extent) { return extent > 0 && extent <= 256; };
    if (at != end || !std::all_of(extents.begin(), extents.end(), plausible)) continue;
    take(modifier);
    return extents;
  }
  refuse("a shape is missing or unknown");
}

Space Decoder::take_space() {
  switch (take_one_of({"global", "shared", "shared::cta", "shared::cluster", "local", "const",
                       "param", "param::entry", "param::func"})) {
    case -1: return Space::generic;
    case 0: return Space::global;
    case 1:
    case 2: return Space::shared;
    case 3: require_sm(90); return Space::cluster;
    case 4: return Space::local;
    case 5: return Space::constant;
    default: return Space::param;
  }
}

bool Decoder::take_rounding() {
  const int index = take_one_of({"rn", "rz", "rm", "rp", "rna"});
  if (index >= 0) in.round = static_cast<Round>(index);
  return index >= 0;
}

void Decoder::take_vector() { in.count = 1 << (take_one_of({"v2", "v4", "v8"}) + 1); }

void Decoder::take_ordering(Order default_order, Scope default_scope) {
  const int order = take_one_of({"weak", "relaxed", "acquire", "release", "acq_rel"});
  const int scope = take_one_of({"cta", "cluster", "gpu", "sys"});
  if (scope == 1) require_sm(90);
  in.order = order < 0 ? default_order : static_cast<Order>(order);
  in.scope = scope < 0 ? default_scope : static_cast<Scope>(std::min(scope, 2));
}

bool Decoder::take_cache_hints() {
  take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  take_one_of({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
               "L1::no_allocate"});
  take_one_of({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  take_one_of({"L2::64B", "L2::128B", "L2::256B"});
  return take("L2::cache_hint");
}

}  // namespace kiln::sim
