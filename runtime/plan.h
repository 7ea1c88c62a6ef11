#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "argument.h"

// A launch plan is a kernel's host program as data: integer expressions over the arguments, and
// the checks, outputs and launches that refer to them. A call's arguments are numbered with the
// parameters first, in order, and then the outputs.
namespace kiln::detail {

// A launch keeps everything on the stack, so a plan past these limits is refused.
inline constexpr int max_arguments = 64;  ///< Parameters and outputs together.
inline constexpr int max_expressions = 8192;
inline constexpr int max_workspaces = 32;
inline constexpr int max_kernel_arguments = 512;
inline constexpr int max_tensor_maps = 24;  ///< For one launch.

/// An index into `Plan::expressions`. An expression refers only to earlier ones.
using ExprId = int32_t;

struct Expr {
  /// Arithmetic is on 64 bits and wraps; division truncates, and gives 0 for a divisor of 0.
  enum class Op : uint8_t {
    constant,         ///< `value`
    address,          ///< of argument a
    extent,           ///< of argument a on axis b
    stride,           ///< of argument a on axis b; 0 where the extent is 1
    scalar,           ///< argument a in its parameter's dtype: an integer, or a float's bits
    workspace,        ///< the address of workspace a
    sm_count,         ///< of the device
    resident_blocks,  ///< how many blocks of launch a the device runs at once
    add,
    sub,
    mul,
    div,
    rem,
    min,
    max,
    bit_and,
    bit_or,
    bit_xor,
    shift_left,
    shift_right,  ///< arithmetic
    equal,
    less,
    select,  ///< a ? b : c
    given,   ///< whether the call gives argument a
  };

  Op op = Op::constant;
  int32_t a = 0, b = 0, c = 0;
  int64_t value = 0;
};

/// The enumerator's own spelling.
KILN_API std::string_view name_of(Expr::Op op);
using kiln::name_of;

/// What a variant was compiled for, for one argument.
struct ArgumentType {
  Argument::Kind kind = Argument::Kind::none;
  DType dtype = f32;
  int rank = 0;
  TensorClass layout;
  Argument constant;  ///< The value, where the parameter is a constant.
  bool written = false;
  bool may_alias = false;  ///< An output that may be the very same view as an input.
};

/// A condition of the author's. Its error is `message`, then the call's tensors by name.
struct Requirement {
  ExprId condition = 0;
  std::string message;  ///< Begins with "file:line: ".
};

struct Output {
  DType dtype = f32;
  std::vector<ExprId> shape;  ///< These precede every expression that reads the output.
};

struct Workspace {
  std::string name;
  ExprId bytes = 0;
  bool zeroed = false;
};

/// A TMA descriptor; dimension 0 is innermost. An empty tensor's has one element in a row, and no
/// memory.
struct TensorMap {
  DType dtype = f32;
  ExprId address = 0;
  std::vector<ExprId> extents;
  std::vector<ExprId> byte_strides;  ///< Of dimensions 1 and up.
  std::vector<int> box;
  int swizzle_bytes = 0;
  /// An im2col map has the lower corner, the upper corner and the step of each dimension between
  /// the first and the last. Its box is the channels, the pixels, and then ones.
  std::vector<int> sweeps;
};

struct KernelArgument {
  bool is_tensor_map = false;
  int32_t index = 0;  ///< Into `Launch::tensor_maps`, or an ExprId, whose low bytes are passed.
};

struct Launch {
  std::string entry;
  std::array<ExprId, 3> grid{};  ///< In blocks. An empty grid is skipped.
  std::array<int, 3> cluster{1, 1, 1};
  int threads = 0;
  int shared_bytes = 0;
  bool cooperative = false;
  bool dependent = false;  ///< Programmatic dependent launch: the kernel does its own waiting.
  bool beside_previous = false;  ///< Runs side by side with the launch before it.
  std::vector<TensorMap> tensor_maps;
  std::vector<KernelArgument> arguments;
  int threads_y = 1, threads_z = 1;  ///< Factors of `threads`, for a kernel in CUDA C++.
};

struct Plan {
  std::vector<ArgumentType> signature;
  std::vector<Expr> expressions;
  std::vector<ExprId> guards;  ///< The plan serves a call only if all of these are non-zero.
  std::vector<Requirement> requirements;
  std::vector<Output> outputs;
  std::vector<Workspace> workspaces;
  std::vector<Launch> launches;
  ExprId flops = -1, bytes = -1;  ///< The declared work, or -1.
};

/// What the assembler reported for one entry.
struct Resources {
  std::string entry;
  int registers = 0;
  int spilled_bytes = 0;
};

/// A kernel compiled for one target and one class of arguments.
struct Variant {
  std::string target;  ///< Such as "sm_90a".
  Plan plan;
  std::string ptx;
  std::vector<std::string> cubins;  ///< None, one for all entries, or one for each launch.
  std::vector<Resources> resources;
  std::vector<std::string> warnings;  ///< Spills, serialised wgmma, an ignored register budget.

  std::string_view cubin_of(size_t launch) const {
    if (cubins.size() == 1) launch = 0;
    return launch < cubins.size() ? cubins[launch] : std::string_view();
  }
};

/// Throws unless every index in `plan` is in range and every limit is kept.
KILN_API void validate(const Plan& plan, std::span<const Parameter> parameters);

/// The value of `expressions[id]`, which must depend on neither workspace nor device.
KILN_API int64_t evaluate(std::span<const Expr> expressions, ExprId id,
                          std::span<const Parameter> parameters,
                          std::span<const Argument> arguments);

}  // namespace kiln::detail
