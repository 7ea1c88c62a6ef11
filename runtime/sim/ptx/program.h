#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/sim/machine/card.h"
#include "runtime/sim/ptx/syntax.h"

// An entry and the functions that it calls, decoded for running. Every operand is a row of a
// warp's register file: constants and special registers have rows too.
namespace kiln::sim {

struct Warp;
struct Instruction;

enum class Step : uint8_t {
  next,
  blocked,  ///< Nothing was done; try again later.
  polled,   ///< Done, but the lanes look like they are spinning, so others should run.
};

using Handler = Step (*)(Warp&, const Instruction&, Lanes);

/// What the scheduler and the checks need to know of an instruction beyond its handler.
enum class Op : uint8_t {
  compute,
  branch,  ///< To `target`.
  jump,    ///< To the instruction whose index is operand 0.
  exit,
  // These move bytes within and between registers, so definedness is followed byte by byte.
  move,
  pack,
  unpack,
  select,
  permute,
  mask,
  shift,
  bitwise,
  convert,
  shuffle,
  /// The handler follows definedness itself.
  transfer,
  wgmma,
};

/// Which lanes must reach an instruction together.
enum class Meeting : uint8_t {
  none,
  members,           ///< Those in the mask that is the last operand.
  members_anywhere,  ///< The same, but they may be at different copies of the instruction.
  live,              ///< All that have not exited.
  live_anywhere,
  whole,  ///< All 32.
};

struct Operand {
  uint32_t row = 0;
  int32_t offset = 0;  ///< Of an address.
};

struct Instruction {
  Handler run = nullptr;
  const Operand* operands = nullptr;  ///< Outputs, then inputs.
  uint32_t guard = 0;                 ///< A predicate's row, or 0.
  uint32_t target = 0;                ///< A branch's target, or a number that the handler needs.
  uint16_t outputs = 0, inputs = 0;
  Op op = Op::compute;
  Meeting meeting = Meeting::none;
  Type type = Type::none, source_type = Type::none, second_type = Type::none;
  Space space = Space::generic;
  Scope scope = Scope::block;
  Order order = Order::weak;
  Round round = Round::nearest;
  uint8_t mode = 0;   ///< Which variant, in the handler's own terms.
  uint8_t flags = 0;  ///< Likewise.
  uint8_t count = 1;  ///< Elements in a vector.
  bool guard_negated : 1 = false;
  bool flush : 1 = false;
  bool saturate : 1 = false;
  bool widened : 1 = false;        ///< Every element of an MMA's operands takes a byte.
  bool has_effect : 1 = false;     ///< Other warps can tell that it ran.
  bool touches_wgmma : 1 = false;  ///< It names a register that a wgmma uses.
  bool result_unused : 1 = false;  ///< Of an atomic.
  bool seeds_swap : 1 = false;     ///< A plain load that gives a compare-and-swap its first guess.
};

struct InstructionSource {
  uint32_t ptx_line = 0;
  uint32_t location = 0;
  uint32_t mnemonic = 0;  ///< Into `Program::mnemonics`.
};

/// A row that is filled when a warp starts.
struct SpecialRow {
  uint32_t row = 0;
  Word (*value)(const Warp&, int lane, uint32_t argument) = nullptr;
  uint32_t argument = 0;
};

/// A named range of some space.
struct Symbol {
  std::string name;
  uint64_t offset = 0, bytes = 0;
  Type type = Type::b8;
};

/// From a `// kiln.role` comment.
struct Role {
  uint32_t first_warp = 0, warps = 0;
  std::string name;
};

/// From a `// kiln.shared` comment.
struct SharedTensor {
  struct Digit {
    uint32_t axis = 0, extent = 1, stride = 0;
  };
  uint32_t offset = 0, bytes = 0, element_bytes = 1, swizzle = 0, line = 0;
  std::vector<Digit> digits;
  std::string name;
};

/// A module's `.global` and `.const` variables, which its entries share.
struct ModuleData {
  std::vector<Symbol> globals;  ///< Their offsets are host addresses.
  std::vector<Symbol> constants;
  std::vector<uint8_t> global_storage, constant_storage;
};

/// The registers and local memory that a function has to itself, which a recursive call sets aside.
struct Frame {
  uint32_t first_row = 0, end_row = 0, first_byte = 0, end_byte = 0;
};

struct Program {
  std::string entry;
  LaunchBounds bounds;
  std::vector<Instruction> code;
  std::vector<Operand> operands;
  std::vector<uint32_t> function_starts;  ///< By a function's address less 1; 0 if not decoded.
  std::vector<Frame> frames;

  uint32_t rows = 1;  ///< Row 0 takes results that nobody wants.
  std::vector<std::pair<uint32_t, Word>> constants;
  std::vector<SpecialRow> specials;

  std::vector<Symbol> parameters;
  uint32_t parameter_bytes = 0;
  std::vector<Symbol> shared_variables;  ///< In order of address.
  std::string dynamic_shared_name;
  uint32_t static_shared_bytes = 0, dynamic_shared_start = shared_start;
  uint32_t local_bytes = 0;  ///< Below the stack.
  std::shared_ptr<ModuleData> data;

  uint32_t tensor_group = 0;  ///< How many blocks share each tcgen05 operation; 0 if there is none.
  bool uses_wgmma = false, sets_registers = false, syncs_grid = false, uses_scratch = false;

  std::vector<InstructionSource> sources;  ///< One for each instruction.
  std::vector<std::string> mnemonics;
  std::vector<SourceLocation> locations;
  std::map<uint32_t, std::string> files;
  std::vector<Role> roles;
  std::vector<SharedTensor> shared_tensors;
};

/// Lays out and initializes a module's variables.
std::shared_ptr<ModuleData> make_module_data(const Module& module);

bool runs_on(const Module& module, const Card& card);

/// Throws unless `card` can run the entry.
std::unique_ptr<Program> decode(const Module& module, std::string_view entry, const Card& card,
                                std::shared_ptr<ModuleData> data);

/// Reads the entry's `// kiln.` comments; malformed ones are only comments.
void read_notes(const Module& module, Program& program);

}  // namespace kiln::sim
