// Branches and calls. A function has one set of registers and parameters, which a recursive call
// sets aside, and its local variables are on a stack. Arguments and results go through an area that
// all calls share.
#include <algorithm>
#include <cstring>

#include "runtime/sim/checks/report.h"
#include "runtime/sim/instructions/lanewise.h"
#include "runtime/sim/ptx/decoder.h"
#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {
namespace {

constexpr uint32_t transfer_bytes = 1024;
constexpr Word recursion_mark = Word{1} << 32;

size_t words_for(uint32_t bytes) { return bytes / sizeof(Word) + 1; }

[[noreturn]] void report_stack_overflow(const Warp& warp, const Instruction& in, int lane) {
  fail(Finding::out_of_bounds, "a thread's stack grows past 512 KiB",
       {describe_step(warp, in, lane), "check that the recursion ends"});
}

// Operands: the destination and source offsets. `target` counts the bytes.
Step copy_local(Warp& warp, const Instruction& in, Lanes lanes) {
  const Word to = warp.row(in, 0)[0], from = warp.row(in, 1)[0];
  for (const int lane : each(lanes)) {
    std::memmove(warp.local(lane) + to, warp.local(lane) + from, in.target);
    for (uint32_t byte = 0; byte < in.target && warp.poison.active(); ++byte) {
      Origin origin;
      const uint32_t poisoned = warp.poison.in_local(lane, from + byte, 1, origin);
      warp.poison.set_local(lane, to + byte, 1, poisoned, origin);
    }
  }
  return Step::next;
}

Step load_argument(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    warp.row(in, 0)[lane] = 0;
    std::memcpy(&warp.row(in, 0)[lane], warp.local(lane) + warp.row(in, 1)[0], in.target);
    if (!warp.poison.active() || in.operands[0].row == 0) continue;
    Poison::Row& row = warp.poison[in.operands[0].row];
    row.set(lane, warp.poison.in_local(lane, warp.row(in, 1)[0], in.target, row.origin));
  }
  return Step::next;
}

Step store_argument(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    std::memcpy(warp.local(lane) + warp.row(in, 0)[0], &warp.row(in, 1)[lane], in.target);
    if (!warp.poison.active()) continue;
    const Poison::Row& row = warp.poison[in.operands[1].row];
    warp.poison.set_local(lane, warp.row(in, 0)[0], in.target, row.bytes[lane], row.origin);
  }
  return Step::next;
}

Step find_callee(Warp& warp, const Instruction& in, Lanes lanes) {
  const std::vector<uint32_t>& starts = warp.launch->program.function_starts;
  for (const int lane : each(lanes)) {
    const Word index = warp.row(in, 2)[lane] - 1;
    if (index >= starts.size() || starts[index] == 0)
      fail(Finding::out_of_bounds, "a call's target is not a function",
           {describe_step(warp, in, lane)});
    warp.row(in, 0)[lane] = starts[index];
    warp.row(in, 1)[lane] = warp.pc_of(in) + 2;  // Past the jump.
  }
  return Step::next;
}

// Operands: the function's return address, and the caller's. `target` is the frame.
Step enter_function(Warp& warp, const Instruction& in, Lanes lanes) {
  const Frame& frame = warp.launch->program.frames[in.target];
  const uint32_t bytes = frame.end_byte - frame.first_byte;
  for (const int lane : each(lanes)) {
    Word& return_address = warp.row(in, 0)[lane];
    const Word recursive = return_address != 0 ? recursion_mark : 0;
    if (recursive) {
      warp.set_aside.resize(warp_size);
      std::vector<Word>& saved = warp.set_aside[lane];
      if (saved.size() * sizeof(Word) > max_local_bytes) report_stack_overflow(warp, in, lane);
      for (uint32_t row = frame.first_row; row < frame.end_row; ++row)
        saved.push_back(warp.row(row)[lane]);
      saved.resize(saved.size() + words_for(bytes));
      std::memcpy(&saved[saved.size() - words_for(bytes)], warp.local(lane) + frame.first_byte,
                  bytes);
    }
    return_address = warp.row(in, 1)[lane] | recursive;
  }
  return Step::next;
}

// Operands: the caller's return address, and the function's.
Step leave_function(Warp& warp, const Instruction& in, Lanes lanes) {
  const Frame& frame = warp.launch->program.frames[in.target];
  const uint32_t bytes = frame.end_byte - frame.first_byte;
  for (const int lane : each(lanes)) {
    const Word return_address = std::exchange(warp.row(in, 1)[lane], 0);
    warp.row(in, 0)[lane] = return_address & ~recursion_mark;
    if (!(return_address & recursion_mark)) continue;
    std::vector<Word>& saved = warp.set_aside[lane];
    std::memcpy(warp.local(lane) + frame.first_byte, &saved[saved.size() - words_for(bytes)],
                bytes);
    saved.resize(saved.size() - words_for(bytes));
    for (uint32_t row = frame.end_row; row-- > frame.first_row; saved.pop_back())
      warp.row(row)[lane] = saved.back();
    // Poison is not set aside, so the caller must not inherit the callee's.
    if (!warp.poison.active()) continue;
    warp.poison.set_local(lane, frame.first_byte, bytes, 0, {});
    for (uint32_t row = frame.first_row; row < frame.end_row; ++row) warp.poison[row].set(lane, 0);
  }
  return Step::next;
}

// Operands: the address, the top of the stack, the size. `target` is the alignment.
Step allocate_on_stack(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const Word start = round_up(static_cast<uint32_t>(warp.row(in, 1)[lane]), in.target);
    const Word end = start + static_cast<uint32_t>(warp.row(in, 2)[lane]);
    if (end > max_local_bytes) report_stack_overflow(warp, in, lane);
    warp.row(in, 0)[lane] = start;
    warp.row(in, 1)[lane] = end;
    if (end <= warp.local_bytes) continue;
    std::vector<uint8_t> larger(std::bit_ceil(end) * warp_size);
    for (int other = 0; other < warp_size; ++other)
      std::copy_n(warp.local(other), warp.local_bytes, &larger[std::bit_ceil(end) * other]);
    warp.local_memory = std::move(larger);
    warp.local_bytes = std::bit_ceil(end);
  }
  return Step::next;
}

// A table of `target` branches follows the jump that follows this.
Step index_table(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const uint32_t index = warp.row(in, 1)[lane];
    if (index >= in.target)
      fail(Finding::out_of_bounds, "a branch's index is past the end of its table",
           {describe_step(warp, in, lane)});
    warp.row(in, 0)[lane] = warp.pc_of(in) + 2 + index;
  }
  return Step::next;
}

}  // namespace

Step do_nothing(Warp&, const Instruction&, Lanes) { return Step::next; }

bool Decoder::decode_control() {
  if (opcode == "bra") {
    take("uni");
    expect_operands(1);
    branch_to((*this)[0]);
  } else if (opcode == "brx") {
    decode_indexed_branch();
  } else if (opcode == "call") {
    decode_call();
  } else if (opcode == "ret" || opcode == "exit") {
    take("uni");
    expect_operands(0);
    if (opcode == "ret" && !function_->is_entry) {
      decode_return();
    } else {
      in.op = Op::exit;
      emit(nullptr);
    }
  } else if (opcode == "trap" || opcode == "brkpt") {
    expect_operands(0);
    emit(trap);
  } else if (opcode == "alloca" || opcode == "stacksave" || opcode == "stackrestore") {
    decode_stack();
  } else if (opcode == "pmevent") {
    take("mask");
    expect_operands(1);
    emit(do_nothing);
  } else if (opcode == "nanosleep") {
    type({Type::u32});
    expect_operands(1);
    input((*this)[0]);
    emit(do_nothing);
  } else {
    return false;
  }
  return true;
}

void Decoder::branch_to(const Term& label) {
  for (uint32_t index = statement_->scope;; index = function_->scopes[index].parent) {
    const auto& labels = function_->scopes[index].labels;
    if (const auto found = labels.find(label.name); found != labels.end()) {
      fixups_.push_back({program.code.size(), found->second});
      in.op = Op::branch;
      return emit(nullptr);
    }
    if (index == 0) refuse("there is no label '" + printable(label.name) + "'");
  }
}

void Decoder::decode_indexed_branch() {
  require("idx");
  take("uni");
  expect_operands(2);
  const std::vector<Term>* labels = nullptr;
  for (uint32_t index = statement_->scope; labels == nullptr;
       index = function_->scopes[index].parent) {
    const auto& tables = function_->scopes[index].branch_targets;
    if (const auto found = tables.find((*this)[1].name); found != tables.end())
      labels = &found->second;
    else if (index == 0)
      refuse("there is no table '" + printable((*this)[1].name) + "'");
  }
  const uint32_t destination = new_row();
  output_row(destination);
  input((*this)[0]);
  in.target = labels->size();
  emit(index_table);
  input_row(destination);
  in.op = Op::jump;
  emit(nullptr);
  for (const Term& label : *labels) branch_to(label);
}

uint32_t Decoder::call_row() {
  if (call_row_ == 0) call_row_ = new_row();
  return call_row_;
}

uint32_t Decoder::stack_row() {
  if (stack_row_ != 0) return stack_row_;
  program.specials.push_back({stack_row_ = new_row(), [](const Warp& warp, int, uint32_t) -> Word {
                                return warp.launch->program.local_bytes;
                              }});
  return stack_row_;
}

void Decoder::decode_stack() {
  in.type = type({Type::u32, Type::u64});
  if (opcode == "alloca") {
    expect_operands(2, 3);
    const Word alignment = size() == 3 ? immediate((*this)[2]) : 8;
    in.target = std::clamp<Word>(alignment, 8, max_local_bytes);
    output((*this)[0]);
    output_row(stack_row());
    input((*this)[1]);
    return emit(allocate_on_stack);
  }
  expect_operands(1);
  if (opcode == "stacksave") {
    output((*this)[0]);
    input_row(stack_row());
  } else {
    output_row(stack_row());
    input((*this)[0]);
  }
  emit(move_register);
}

Word Decoder::need_function(std::string_view name) {
  const Function& function = module_.functions.at(defining_name(module_, name));
  if (!function.has_body || function.is_entry)
    refuse("'" + printable(name) + "' is not a function that the file defines");
  if (std::find(functions_.begin(), functions_.end(), &function) == functions_.end())
    functions_.push_back(&function);
  return function_address(module_, name);
}

void Decoder::pass(std::span<const Term> values, bool outward) {
  if (!std::exchange(has_transfer_area_, true)) {
    transfer_area_ = program.local_bytes;
    program.local_bytes += transfer_bytes;
  }
  uint64_t used = 0;
  for (const Term& value : values) {
    const Variable* variable =
        value.kind == Term::Kind::name ? lookup(value.name).variable : nullptr;
    const bool in_memory = variable != nullptr && space_of(value) == Space::local;
    in.target = in_memory ? variable->bytes : sizeof(Word);
    if (used + in.target > transfer_bytes) refuse("a call may pass at most 1024 bytes");
    const Word slot = transfer_area_ + used;
    used += round_up(in.target, sizeof(Word));
    if (in_memory) {
      constant(outward ? slot : local_offset(*variable));
      constant(outward ? local_offset(*variable) : slot);
      emit(copy_local);
    } else if (outward) {
      constant(slot);
      input(value);
      emit(store_argument);
    } else {
      output(value);
      constant(slot);
      emit(load_argument);
    }
  }
}

static std::vector<Term> as_terms(const std::vector<std::string_view>& names) {
  std::vector<Term> terms;
  for (const std::string_view name : names)
    terms.push_back({.kind = Term::Kind::name, .name = name});
  return terms;
}

void Decoder::decode_prologue() {
  in = {};
  // What all functions share is placed first, so that it lies in no frame.
  call_row();
  carry_row();
  stack_row();
  pass({}, true);
  in.target = program.frames.size();
  program.frames.push_back({.first_row = program.rows, .first_byte = program.local_bytes});
  return_row_ = new_row();
  program.specials.push_back({return_row_, [](const Warp&, int, uint32_t) { return Word{0}; }});
  output_row(return_row_);
  input_row(call_row());
  emit(enter_function);
  output_row(new_row());  // The caller's top of the stack.
  input_row(stack_row());
  emit(move_register);
  for (const NameScope& scope : function_->scopes)
    for (const auto& [name, variable] : scope.variables) {
      if (variable.space != Space::local) continue;
      output_row(register_row({&variable}));
      output_row(stack_row());
      constant(variable.bytes);
      in.target = variable.alignment;
      emit(allocate_on_stack);
    }
  pass(as_terms(function_->parameters), false);
}

void Decoder::decode_return() {
  pass(as_terms(function_->results), true);
  output_row(stack_row());
  input_row(return_row_ + 1);
  emit(move_register);
  output_row(call_row());
  output_row(return_row_);
  in.target = program.frames.size() - 1;
  emit(leave_function);
  input_row(call_row());
  in.op = Op::jump;
  emit(nullptr);
}

bool Decoder::decode_system_call(std::string_view name, std::span<const Term> results,
                                 std::span<const Term> arguments) {
  const bool prints = name == "vprintf";
  if (!prints && name != "__assertfail") return false;
  if (arguments.size() != (prints ? 2 : 5) || results.size() > 1)
    refuse("wrong arguments for " + std::string(name));
  std::vector<uint32_t> rows;
  for (const Term& argument : arguments) {
    if (space_of(argument) != Space::local) {
      rows.push_back(row_of(argument));
      continue;
    }
    const Variable& variable = *lookup(argument.name).variable;
    rows.push_back(new_row());
    output_row(rows.back());
    constant(local_offset(variable));
    in.target = std::min<uint64_t>(variable.bytes, sizeof(Word));
    emit(load_argument);
  }
  const uint32_t result = new_row();
  output_row(result);
  for (const uint32_t row : rows) input_row(row);
  emit(prints ? print_formatted : fail_assertion);
  if (results.empty()) return true;
  pass({}, true);
  constant(transfer_area_);
  input_row(result);
  in.target = sizeof(Word);
  emit(store_argument);
  pass(results, false);
  return true;
}

void Decoder::decode_call() {
  take("uni");
  size_t next = 0;
  const auto take_list = [&]() -> std::span<const Term> {
    if (next < size() && (*this)[next].kind == Term::Kind::list) return (*this)[next++].parts;
    return {};
  };
  const std::span<const Term> results = take_list();
  const Term& callee = (*this)[next++];
  const std::span<const Term> arguments = take_list();
  if (decode_system_call(callee.name, results, arguments)) return;

  if (!module_.functions.contains(callee.name))  // It may be any that a table holds.
    for (const auto& [name, variable] : module_.variables)
      for (const Term& term : variable.initializer)
        if (module_.functions.contains(term.name))
          if (const Function& held = module_.functions.at(defining_name(module_, term.name));
              held.has_body && !held.is_entry)
            need_function(term.name);

  pass(arguments, true);
  const uint32_t destination = new_row();
  output_row(destination);
  output_row(call_row());
  input(callee, Type::b64);
  emit(find_callee);
  input_row(destination);
  in.op = Op::jump;
  emit(nullptr);
  in.op = Op::compute;
  pass(results, false);
}

}  // namespace kiln::sim
