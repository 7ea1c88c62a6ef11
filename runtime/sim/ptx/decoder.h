#pragma once

#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/sim/ptx/program.h"

namespace kiln::sim {

/// Turns statements into instructions. A family of instructions takes the modifiers that it knows,
/// adds operands (outputs first) and calls `emit`. A modifier that nobody took is an error.
///
///     d.in.type = d.type({Type::b32, Type::b64});   // popc.b64 %r1, %rd2;
///     d.simple(1);
///     d.emit(count_bits);
class Decoder {
 public:
  Decoder(const Module& module, Program& program, int sm, bool specific);
  void decode_entry(const Function& entry);

  std::string_view opcode;
  Instruction in;
  Program& program;

  bool take(std::string_view modifier);
  void require(std::string_view modifier);
  /// The index of the choice that is present, or -1.
  int take_one_of(std::initializer_list<std::string_view> choices);
  int require_one_of(std::initializer_list<std::string_view> choices);
  bool has(std::string_view modifier) const;
  /// The first type that has not been taken.
  Type next_type() const;
  Type type();
  Type type(std::initializer_list<Type> allowed);
  /// `m16n8k16`, as {16, 8, 16}.
  std::array<int, 3> shape();
  Space take_space();
  bool take_rounding();
  void take_vector();
  /// Sets the order and scope, if the statement gives them.
  void take_ordering(Order default_order, Scope default_scope);
  /// Returns whether a cache policy ends the operands.
  bool take_cache_hints();

  size_t size() const { return statement_->terms.size(); }
  const Term& operator[](size_t index) const;
  void expect_operands(size_t least, size_t most) const;
  void expect_operands(size_t count) const { expect_operands(count, count); }
  /// The elements of a vector, or a scalar by itself.
  static std::span<const Term> elements(const Term& term);
  Word immediate(const Term& term) const;

  void output(const Term& term);
  /// `d` or `d|p`, as two outputs.
  void output_pair(const Term& term);
  void outputs(const Term& term, size_t count);
  void input(const Term& term, Type type = Type::b32);
  void inputs(const Term& term, size_t count, Type type = Type::b32);
  void constant(Word value);
  void output_row(uint32_t row);
  void input_row(uint32_t row) { pending_.push_back({row}); }
  /// `[base + offset]`. Returns the space to use, which a variable's name may decide.
  Space address(const Term& term, Space space);
  /// One output and `count` inputs of the instruction's type.
  void simple(size_t count);
  uint32_t row_of(const Term& term, Type type = Type::b32);
  uint32_t new_row() { return program.rows++; }
  uint32_t carry_row() { return carry_row_ != 0 ? carry_row_ : carry_row_ = new_row(); }
  /// The space of the variable that `term` names, or `generic`.
  Space space_of(const Term& term);
  bool is_predicate(const Term& term) const;

  /// Adds `in` to the program. Its modifiers stay for a second instruction; its operands do not.
  void emit(Handler handler);
  [[noreturn]] void refuse(const std::string& reason) const;
  void require_sm(int least) const;
  /// Refuses unless the target is one of these, with an "a" or "f" after it.
  void require_specific(std::initializer_list<int> targets) const;
  void require_target(std::string_view target) const;

 private:
  struct Named {
    const Variable* variable = nullptr;
    uint32_t index = 0;  ///< In a family of registers.
  };
  struct Fixup {
    size_t instruction;
    uint32_t statement;
  };

  void decode_function(const Function& function);
  void decode_statement(const Statement& statement);
  void finish();

  Named lookup(std::string_view name) const;
  uint32_t register_row(Named named);
  uint32_t constant_row(Word value);
  uint32_t special_row(std::string_view name);
  uint32_t variable_row(const Variable& variable, Word offset);
  /// The address of `array[index]`.
  uint32_t element_row(const Term& element);
  uint32_t local_offset(const Variable& variable);
  uint32_t shared_offset(const Variable& variable);
  Space home_of(const Variable& variable) const;
  /// An instruction that prepares an operand of the one being built.
  uint32_t emit_helper(Handler handler, std::initializer_list<uint32_t> inputs);
  void append(const Instruction& instruction, std::span<const Operand> operands);

  // Control flow and calls.
  bool decode_control();
  void branch_to(const Term& label);
  void decode_indexed_branch();
  void decode_call();
  bool decode_system_call(std::string_view name, std::span<const Term> results,
                          std::span<const Term> arguments);
  void decode_stack();
  void decode_prologue();
  void decode_return();
  void pass(std::span<const Term> values, bool outward);
  Word need_function(std::string_view name);
  uint32_t call_row();
  uint32_t stack_row();

  const Module& module_;
  int sm_;
  bool specific_;  ///< The target ends in "a" or "f".
  const Function* function_ = nullptr;
  const Statement* statement_ = nullptr;
  std::vector<std::string_view> modifiers_;
  std::vector<Operand> pending_;
  std::vector<uint32_t> first_operands_;
  std::vector<Fixup> fixups_;
  std::vector<const Function*> functions_;
  std::map<std::pair<const Variable*, uint32_t>, uint32_t> registers_;
  std::unordered_map<Word, uint32_t> constants_;
  std::unordered_map<std::string_view, uint32_t> specials_, mnemonics_;
  std::unordered_map<const Variable*, uint32_t> offsets_;
  std::unordered_map<Word, uint32_t> shared_rows_;
  uint32_t dynamic_alignment_ = 16;
  uint32_t carry_row_ = 0;
  uint32_t call_row_ = 0;    ///< Where a caller leaves the return address.
  uint32_t return_row_ = 0;  ///< Where the function being decoded keeps it.
  uint32_t stack_row_ = 0;
  uint32_t transfer_area_ = 0;
  bool has_transfer_area_ = false;
};

// Each family returns false if the opcode is not one of its own.
bool decode_move(Decoder& d);
bool decode_integer(Decoder& d);
bool decode_float(Decoder& d);
bool decode_compare(Decoder& d);
bool decode_convert(Decoder& d);
bool decode_memory(Decoder& d);
bool decode_atomic(Decoder& d);
bool decode_collective(Decoder& d);
bool decode_barrier(Decoder& d);
bool decode_mbarrier(Decoder& d);
bool decode_copy(Decoder& d);
bool decode_tensor_map(Decoder& d);
bool decode_matrix(Decoder& d);
bool decode_mma(Decoder& d);
bool decode_wmma(Decoder& d);
bool decode_wgmma(Decoder& d);
bool decode_tensor_memory(Decoder& d);
bool decode_launch_control(Decoder& d);
bool decode_video(Decoder& d);

Step move_register(Warp& warp, const Instruction& in, Lanes lanes);
/// `flags` has a bit for each layer of the clock that the fence fills.
Step fence_layers(Warp& warp, const Instruction& in, Lanes lanes);
Step do_nothing(Warp& warp, const Instruction& in, Lanes lanes);
Step print_formatted(Warp& warp, const Instruction& in, Lanes lanes);
Step fail_assertion(Warp& warp, const Instruction& in, Lanes lanes);
Step trap(Warp& warp, const Instruction& in, Lanes lanes);
/// Sets `touches_wgmma` throughout.
void mark_wgmma_registers(Program& program);
void mark_atomic_idioms(Program& program);
/// Its `value` is null if `name` is no special register.
SpecialRow special_register(std::string_view name);

/// `symbols` is in order of name.
const Symbol* find_symbol(const std::vector<Symbol>& symbols, std::string_view name);
/// A function's own name, or for an alias that of the function that it stands for.
std::string_view defining_name(const Module& module, std::string_view function);
Word function_address(const Module& module, std::string_view name);
Word literal_bits(const Term& term, Type type, uint32_t line);

}  // namespace kiln::sim
