#include "runtime/plan.h"

#include "runtime/internal/evaluator.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

/// Launching checks no index, and a plan may come from a file, so all are checked here.
class Validator {
 public:
  Validator(const Plan& plan, std::span<const Parameter> parameters)
      : plan_(plan), parameters_(parameters) {}

  void run() {
    limit(plan_.signature.size(), max_arguments, "parameters and outputs");
    limit(plan_.expressions.size(), max_expressions, "expressions");
    limit(plan_.workspaces.size(), max_workspaces, "workspaces");
    check_signature();
    for (ExprId id = 0; id < std::ssize(plan_.expressions); ++id) check_expression(id);
    stages_ = stages_of(plan_.expressions);

    for (ExprId guard : plan_.guards) use(guard, Stage::arguments, "a guard");
    for (const Requirement& requirement : plan_.requirements) {
      use(requirement.condition, Stage::workspace, "a requirement");
    }
    for (const Output& output : plan_.outputs) {
      for (ExprId extent : output.shape) use(extent, Stage::arguments, "an output's shape");
    }
    for (const Workspace& workspace : plan_.workspaces) {
      use(workspace.bytes, Stage::device, "a workspace's size");
    }
    for (ExprId work : {plan_.flops, plan_.bytes}) {
      if (work != -1) use(work, Stage::arguments, "the declared work");
    }
    for (const Launch& launch : plan_.launches) check_launch(launch);
  }

 private:
  static void expect(bool condition, const char* what) {
    if (!condition) refuse("the launch plan is not valid: ", what);
  }

  static void limit(size_t count, size_t most, const char* what) {
    if (count > most) refuse("the launch plan has ", count, " ", what, "; the most is ", most);
  }

  static bool within(int64_t index, size_t size) {
    return index >= 0 && static_cast<size_t>(index) < size;
  }

  void use(ExprId id, Stage latest, const char* what) const {
    expect(within(id, stages_.size()), "an expression does not exist");
    if (stages_[id] > latest) {
      refuse(what, " may not depend on ",
             stages_[id] == Stage::device ? "the device" : "a workspace's address");
    }
  }

  void check_signature() const {
    expect(plan_.signature.size() == parameters_.size() + plan_.outputs.size(),
           "its signature is not the parameters and the outputs");
    for (size_t i = 0; i < plan_.signature.size(); ++i) {
      const ArgumentType& type = plan_.signature[i];
      const bool is_tensor = type.kind == Argument::Kind::tensor;
      if (is_tensor) {
        expect(within(type.rank, max_rank + 1), "a tensor has too many axes");
        expect(type.layout.unit_axis >= -1 && type.layout.unit_axis < type.rank,
               "a tensor's unit axis does not exist");
      }
      if (i >= parameters_.size()) {
        const Output& output = plan_.outputs[i - parameters_.size()];
        expect(is_tensor && type.dtype == output.dtype && type.rank == std::ssize(output.shape),
               "an output differs from its signature");
      } else if (type.kind != Argument::Kind::none) {
        expect(is_tensor == (parameters_[i].kind == Parameter::Kind::tensor),
               "a parameter differs from its signature");
      }
    }
  }

  void check_expression(ExprId id) const {
    const Expr& e = plan_.expressions[id];
    const std::array operands{e.a, e.b, e.c};
    for (int i = 0; i < operand_count(e.op); ++i) {
      expect(within(operands[i], id), "an expression refers to a later one");
    }
    switch (e.op) {
      case Expr::Op::address:
      case Expr::Op::extent:
      case Expr::Op::stride:
        expect(within(e.a, plan_.signature.size()) &&
                   plan_.signature[e.a].kind == Argument::Kind::tensor,
               "an expression reads a tensor that does not exist");
        expect(e.op == Expr::Op::address || within(e.b, plan_.signature[e.a].rank),
               "an expression reads an axis that does not exist");
        break;
      case Expr::Op::scalar:
      case Expr::Op::given:
        expect(within(e.a, parameters_.size()), "an expression reads a scalar that does not exist");
        break;
      case Expr::Op::workspace:
        expect(within(e.a, plan_.workspaces.size()), "a workspace does not exist");
        break;
      case Expr::Op::resident_blocks:
        expect(within(e.a, plan_.launches.size()), "a launch does not exist");
        break;
      default: break;
    }
  }

  void check_launch(const Launch& launch) const {
    limit(launch.arguments.size(), max_kernel_arguments, "arguments to one launch");
    limit(launch.tensor_maps.size(), max_tensor_maps, "tensor maps in one launch");
    expect(launch.threads >= 1 && launch.threads <= 1024, "a block needs 1 to 1024 threads");
    expect(launch.threads_y >= 1 && launch.threads_z >= 1 &&
               launch.threads % (int64_t{launch.threads_y} * launch.threads_z) == 0,
           "a block's extents");
    expect(launch.shared_bytes >= 0, "shared memory is negative");
    for (int blocks : launch.cluster) expect(blocks >= 1 && blocks <= 16, "a cluster's size");
    for (ExprId blocks : launch.grid) use(blocks, Stage::workspace, "a grid");
    for (const TensorMap& map : launch.tensor_maps) {
      const size_t rank = map.extents.size();
      expect(
          rank >= 1 && rank <= 5 && map.box.size() == rank && map.byte_strides.size() == rank - 1,
          "a tensor map's rank");
      for (int extent : map.box)
        expect(extent != 0 && extent >= -256 && extent <= 256, "a tensor map's box");
      expect(map.sweeps.empty() || map.sweeps.size() + 6 == 3 * rank, "a tensor map's sweeps");
      const int swizzle = map.swizzle_bytes;
      expect(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128,
             "a tensor map's swizzle");
      use(map.address, Stage::workspace, "a tensor map");
      for (ExprId id : map.extents) use(id, Stage::workspace, "a tensor map");
      for (ExprId id : map.byte_strides) use(id, Stage::workspace, "a tensor map");
    }
    for (const KernelArgument& argument : launch.arguments) {
      expect(within(argument.index,
                    argument.is_tensor_map ? launch.tensor_maps.size() : stages_.size()),
             "a launch's argument does not exist");
    }
  }

  const Plan& plan_;
  std::span<const Parameter> parameters_;
  std::vector<Stage> stages_;
};

}  // namespace

std::string_view name_of(Expr::Op op) {
  static constexpr std::array names = {"constant", "address",   "extent",     "stride",
                                       "scalar",   "workspace", "sm_count",   "resident_blocks",
                                       "add",      "sub",       "mul",        "div",
                                       "rem",      "min",       "max",        "bit_and",
                                       "bit_or",   "bit_xor",   "shift_left", "shift_right",
                                       "equal",    "less",      "select",     "given"};
  static_assert(names.size() == static_cast<size_t>(Expr::Op::given) + 1);
  return names.at(static_cast<size_t>(op));
}

void validate(const Plan& plan, std::span<const Parameter> parameters) {
  Validator(plan, parameters).run();
}

}  // namespace kiln::detail
