#include "dsl/cuda.h"

#include "compiler/codegen/foreign_ptx.h"
#include "dsl/core/math.h"
#include "dsl/threads.h"
#include "dsl/trace/view.h"
#include "runtime/error.h"

namespace kiln {

using namespace detail;

namespace {

// In the order of DType. tf32 is held as a float.
constexpr std::array<std::string_view, 16> cuda_types = {"bool",
                                                         "signed char",
                                                         "short",
                                                         "int",
                                                         "long long",
                                                         "unsigned char",
                                                         "unsigned short",
                                                         "unsigned",
                                                         "unsigned long long",
                                                         "__half",
                                                         "__nv_bfloat16",
                                                         "float",
                                                         "double",
                                                         "float",
                                                         "__nv_fp8_e4m3",
                                                         "__nv_fp8_e5m2"};

std::string_view cuda_type(DType type) { return cuda_types[static_cast<size_t>(type)]; }

CudaModule compile(const std::string& source, const std::string& kernel) try {
  return compile_cuda(source, kernel, target().name);
} catch (const Error& error) {
  reject("{}", error.what());
}

/// Adds to what goes before the kernels in the PTX, unless it is there already.
void declare(Trace& trace, const std::string& declarations) {
  mlir::Operation* module = trace.program->getParentOp();
  const auto earlier = module->getAttrOfType<mlir::StringAttr>(foreign_ptx_attribute);
  const std::string text = earlier ? earlier.str() : "";
  const bool is_new = text.find(declarations) == std::string::npos;
  module->setAttr(foreign_ptx_attribute,
                  trace.builder.getStringAttr(is_new ? text + declarations : text));
}

/// A statement that moves `variable` from or to operand `index` of the inline PTX.
std::string transfer(DType type, int index, const std::string& variable, bool is_result) {
  const int bits = type == boolean ? 32 : std::max(16, 8 * size_of(type));
  const std::string operand = fmt::format("KILN_OPERAND_{}", index);
  std::string instruction =
      fmt::format("mov.b{} {}, {};", bits, is_result ? operand : "%0", is_result ? "%0" : operand);
  if (type == boolean)
    instruction =
        is_result ? "setp.ne.b32 " + operand + ", %0, 0;" : "selp.b32 %0, 1, 0, " + operand + ";";
  return fmt::format(
      fmt::runtime(
          is_result
              ? R"({{ {0} bits = 0; memcpy(&bits, &{1}, sizeof {1}); asm volatile("{2}" :: "{3}"(bits)); }})"
              : R"({{ {0} bits; asm volatile("{2}" : "={3}"(bits)); memcpy(&{1}, &bits, sizeof {1}); }})"),
      cuda_type(unsigned_of_size(bits / 8)), variable, instruction,
      bits == 16   ? 'h'
      : bits == 32 ? 'r'
                   : 'l');
}

/// A kernel whose body is the call, with its operands and its result in registers.
std::string wrap_call(const std::string& source, const std::string& name, DType result,
                      const Values& operands) {
  std::string headers, body;
  const auto type_name = [&](DType type) {
    if (is_float(type) && size_of(type) < 4)
      headers += fmt::format("#include <cuda_{}.h>\n", type == f16    ? "fp16"
                                                       : type == bf16 ? "bf16"
                                                                      : "fp8");
    return cuda_type(type);
  };
  std::vector<std::string> names;
  for (const Value& operand : operands) {
    names.push_back(fmt::format("kiln_operand{}", names.size()));
    body +=
        fmt::format("{} {}; {} ", type_name(operand.dtype()), names.back(),
                    transfer(operand.dtype(), static_cast<int>(names.size()), names.back(), false));
  }
  body += fmt::format("const auto kiln_result = static_cast<{}>({}({})); {}", type_name(result),
                      name, fmt::join(names, ", "), transfer(result, 0, "kiln_result", true));
  return fmt::format(
      "{}#line 1\n{}\n#line 1 \"the call\"\nextern \"C\" __global__ void kiln_call() {{ {} }}",
      headers, source, body);
}

/// What a parameter of a CUDA kernel is. NVRTC works it out as one byte.
struct ParameterKind {
  static constexpr int other = 31, to_const = 32, to_mutable = 64;

  bool is_pointer() const { return code >= to_const; }
  /// Of the number, or of what the pointer points at.
  std::optional<DType> dtype() const {
    return code % to_const == other ? std::nullopt
                                    : std::optional(static_cast<DType>(code % to_const - 1));
  }

  int code;
};

/// Defines the array `kiln_kinds`, of the kernel's `ParameterKind`s.
std::string describe_parameters(const std::string& name) {
  std::string text = fmt::format(
      "\n#line 1 \"the launch\"\nstruct __half; struct __nv_bfloat16; struct __nv_fp8_e4m3; struct "
      "__nv_fp8_e5m2; "
      "template <class T> constexpr int kiln_kind = {}; "
      "template <class T> constexpr int kiln_kind<const T*> = {} + kiln_kind<T> % 32; "
      "template <class T> constexpr int kiln_kind<T*> = {} + kiln_kind<T> % 32; ",
      ParameterKind::other, ParameterKind::to_const, ParameterKind::to_mutable);
  const auto add = [&](std::string_view type, DType dtype) {
    text += fmt::format("template <> constexpr int kiln_kind<{}> = {}; ", type,
                        static_cast<int>(dtype) + 1);
  };
  for (const auto [index, type] : llvm::enumerate(cuda_types))
    if (static_cast<DType>(index) != tf32) add(type, static_cast<DType>(index));
  add("long", i64);
  add("unsigned long", u64);
  return text +
         fmt::format(
             "template <class... P> struct kiln_list {{ unsigned char kinds[sizeof...(P) + 1] = "
             "{{kiln_kind<P>...}}; }}; "
             "template <class... P> __device__ kiln_list<P...> kiln_list_of(void (*)(P...)); "
             "extern \"C\" {{ __device__ decltype(kiln_list_of(&{})) kiln_kinds; }}",
             name);
}

Value host_integer(const Value& value, const std::string& what) {
  Trace& trace = tracing();
  if (!Trace::literal(value) && !trace.is_host(trace.peek(value)))
    reject("{} must be a value that the host knows", what);
  return value;
}

Value pointer_to(const Tensor& tensor, ParameterKind kind, bool strided, const std::string& what) {
  const TensorState& state = tensor.state();
  const DType dtype = state.dtype == tf32 ? f32 : state.dtype;
  if (!kind.is_pointer()) reject("{} is a tensor, but its parameter is no pointer", what);
  if (kind.dtype() && kind.dtype() != dtype && kind.dtype() != u8)
    reject("{} is a tensor of {}, but its parameter points at {}", what, name_of(dtype),
           cuda_type(*kind.dtype()));
  Value offset = cast(0, i64);
  if (!state.is_global() || state.is_indexed() ||
      !llvm::all_of(llvm::seq(tensor.rank()), [&](int axis) { return tensor.has_stride(axis); }))
    reject("{} must be a view that strides can describe", what);
  for (const Axis& axis : resolve(state, {}).axes)
    offset = offset + cast(axis.origin, i64) * axis.stride;
  if (!strided) {
    Value dense = true, step = cast(1, i64);
    for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
      dense = dense && (tensor.dim(axis) == 1 || tensor.stride(axis) == step);
      step = step * tensor.dim(axis);
    }
    require(dense || step == 0, what + " must be dense and row-major");
  }
  if (kind.code >= ParameterKind::to_mutable) tracing().call.note_written(state.resource);
  return state.address + offset * size_of(dtype);
}

/// An integer whose low bytes are the parameter's.
Value number_for(const Value& value, ParameterKind kind, const std::string& what) {
  if (kind.is_pointer() || !kind.dtype()) reject("{} is a number, but its parameter is not", what);
  const DType type = *kind.dtype();
  const std::optional<Literal> literal = Trace::literal(value);
  if (is_float(type) && literal) {
    int64_t bits = 0;
    encode(type, literal->real, &bits);
    return cast(bits, i64);
  }
  if (is_float(type) ? value.dtype() != type : is_float(value.dtype()))
    reject("{} is {}, but its parameter is {}", what, name_of(value.dtype()), cuda_type(type));
  if (is_float(type)) {
    auto scalar = tracing().peek(value).getDefiningOp<arith::BitcastOp>();
    if (!scalar)
      reject("{} must be a Scalar parameter or a constant: the host does no float arithmetic",
             what);
    return tracing().wrap(scalar.getIn(), signed_of_size(size_of(type)));
  }
  if (value.dtype() == type) return value;
  const Value wide = cast(host_integer(value, what), i64);
  const int bits = type == boolean ? 1 : 8 * size_of(type) - (is_signed(type) ? 1 : 0);
  if (bits < 63) {
    const int64_t limit = int64_t{1} << bits;
    require(wide >= (is_signed(type) ? -limit : 0) && wide < limit,
            fmt::format("{} does not fit in {}", what, cuda_type(type)));
  }
  return wide;
}

}  // namespace

Value call_cuda(const std::string& source, const std::string& name, DType result,
                const Values& operands, Location where) {
  Trace& trace = Trace::in_launch(where, "call_cuda");
  if (operands.empty()) reject("call_cuda needs an operand");
  const ForeignBody body =
      adopt_body(compile(wrap_call(source, name, result, operands), "kiln_call"));
  declare(trace, body.declarations);
  return inline_ptx(body.text, {result}, operands, {.pure = true}, where)[0];
}

void launch_cuda(const std::string& source, const std::string& name,
                 const CudaLaunchOptions& options, const std::vector<CudaArgument>& arguments,
                 Location where) {
  Trace& trace = Trace::at(where);
  if (trace.launch) reject("launch_cuda belongs outside a launch");
  auto [x, y, z] = options.block;
  y = y == 0 ? 1 : y;
  z = z == 0 ? 1 : z;
  if (std::min({x, y, z}) < 1 || std::max(x, y) > 1024 || z > 64 || x * y * z > 1024)
    reject("launch_cuda: a block has 1 to 1024 threads, and at most 64 in z, not {} x {} x {}", x,
           y, z);
  if (options.shared_bytes < 0 || options.shared_bytes > target().shared_bytes)
    reject("launch_cuda: a block has up to {} bytes of shared memory, not {}",
           target().shared_bytes, options.shared_bytes);

  const CudaModule module = compile(source + describe_parameters(name), name);
  const std::vector<int> kinds = bytes_of_array(module, "kiln_kinds");
  if (kinds.size() != arguments.size())
    reject("{} takes {} arguments, not {}", name, kinds.size(), arguments.size());
  Values passed, grid;
  for (const auto [index, argument] : llvm::enumerate(arguments)) {
    const std::string what = fmt::format("argument {} of {}", index, name);
    const ParameterKind kind{kinds[index]};
    passed.push_back(host_integer(argument.tensor
                                      ? pointer_to(*argument.tensor, kind, options.strided, what)
                                      : number_for(argument.value, kind, what),
                                  what));
  }
  for (const Value& extent : options.grid.extents)
    grid.push_back(host_integer(as_index(extent, "a grid"), "a grid"));

  const ForeignKernel kernel = adopt_kernel(module);
  declare(trace, kernel.file);
  declare(trace, kernel.declarations);
  const auto grid_values = trace.get(grid), passed_values = trace.get(passed);
  auto dispatch =
      trace.emit_on_host<ir::DispatchOp>(kernel.entry, grid_values, passed_values, x * y * z, 1,
                                         options.shared_bytes, false, false, false);
  dispatch->setAttr(block_attribute, trace.builder.getDenseI32ArrayAttr({y, z}));
  ++trace.launch_count;
}

}  // namespace kiln
