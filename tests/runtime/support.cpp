#include "tests/runtime/support.h"

#include <filesystem>

namespace kiln::test {
namespace {

constexpr const char* vector_ptx = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry scale(.param .u64 x, .param .f32 factor, .param .u32 n, .param .u64 y) {
  .reg .pred %p; .reg .b32 %r<5>; .reg .b64 %rd<4>; .reg .f32 %f<2>;
  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;
  mad.lo.u32 %r3, %r0, %r1, %r2;
  ld.param.u32 %r4, [n];
  setp.ge.u32 %p, %r3, %r4;
  @%p bra done;
  mul.wide.u32 %rd0, %r3, 4;
  ld.param.u64 %rd1, [x]; add.u64 %rd1, %rd1, %rd0;
  ld.param.u64 %rd2, [y]; add.u64 %rd2, %rd2, %rd0;
  ld.global.f32 %f0, [%rd1]; ld.param.f32 %f1, [factor];
  mul.f32 %f0, %f0, %f1;
  st.global.f32 [%rd2], %f0;
done:
  ret;
}
.visible .entry accumulate(.param .u64 x, .param .u64 sum) {
  .reg .b32 %r; .reg .b64 %rd<3>; .reg .f32 %f;
  mov.u32 %r, %ctaid.x; mul.wide.u32 %rd0, %r, 4;
  ld.param.u64 %rd1, [x]; add.u64 %rd1, %rd1, %rd0; ld.global.f32 %f, [%rd1];
  ld.param.u64 %rd2, [sum]; red.global.add.f32 [%rd2], %f;
  ret;
}
)";

class HandMadeSource : public detail::VariantSource {
 public:
  HandMadeSource(std::vector<Parameter> parameters, std::function<void(Builder&)> trace,
                 std::atomic<int>* compilations)
      : parameters_(std::move(parameters)), trace_(std::move(trace)), compilations_(compilations) {}

  std::shared_ptr<const detail::Variant> compile(const detail::Request& request) const override {
    if (compilations_ != nullptr) ++*compilations_;
    Builder builder(request, parameters_);
    trace_(builder);
    return std::make_shared<detail::Variant>(builder.variant);
  }
  std::string ir(const detail::Request& request) const override {
    return "for " + std::string(request.target);
  }

 private:
  std::vector<Parameter> parameters_;
  std::function<void(Builder&)> trace_;
  std::atomic<int>* compilations_;
};

detail::ArgumentType type_of(const Argument& argument) {
  if (argument.kind != Argument::Kind::tensor) return {.kind = argument.kind, .constant = argument};
  const TensorView& tensor = argument.tensor;
  return {argument.kind, tensor.dtype, tensor.rank, detail::classify(tensor)};
}

}  // namespace

Builder::Builder(const detail::Request& request, const std::vector<Parameter>& parameters)
    : max_cluster(request.max_cluster),
      parameters_(parameters),
      arguments_(request.arguments.begin(), request.arguments.end()) {
  variant.target = request.target;
  variant.ptx = vector_ptx;
  for (size_t i = 0; i < parameters.size(); ++i) plan.signature.push_back(type_of(arguments_[i]));
}

ExprId Builder::op(Op op, int a, int b, int c) {
  plan.expressions.push_back({op, a, b, c});
  return static_cast<ExprId>(plan.expressions.size() - 1);
}

ExprId Builder::constant(int64_t value) {
  const ExprId id = op(Op::constant);
  plan.expressions.back().value = value;
  return id;
}

int64_t Builder::value(ExprId id) const {
  return evaluate(plan.expressions, id, parameters_, arguments_);
}

bool Builder::choose(ExprId condition) {
  const bool taken = value(condition) != 0;
  plan.guards.push_back(taken ? condition : op(Op::equal, condition, constant(0)));
  return taken;
}

int Builder::output(DType dtype, const std::vector<ExprId>& shape) {
  const size_t index = plan.signature.size();
  if (index == arguments_.size()) arguments_.emplace_back();
  const Argument& passed = arguments_[index];
  if (passed.kind != Argument::Kind::tensor || passed.tensor.dtype != dtype ||
      passed.tensor.rank != std::ssize(shape)) {
    std::vector<int64_t> extents;
    for (ExprId id : shape) extents.push_back(value(id));
    arguments_[index] = row_major(nullptr, dtype, extents);
  }
  plan.signature.push_back(type_of(arguments_[index]));
  plan.signature.back().written = true;
  plan.outputs.push_back({dtype, shape});
  return static_cast<int>(index);
}

ExprId Builder::workspace(const std::string& name, ExprId bytes, bool zeroed) {
  plan.workspaces.push_back({name, bytes, zeroed});
  return op(Op::workspace, static_cast<int>(plan.workspaces.size() - 1));
}

detail::Launch& Builder::launch(const std::string& entry, ExprId blocks, int threads,
                                const std::vector<ExprId>& arguments) {
  const ExprId one = constant(1);
  detail::Launch launch{.entry = entry, .grid = {blocks, one, one}, .threads = threads};
  for (ExprId id : arguments) launch.arguments.push_back({false, id});
  return plan.launches.emplace_back(launch);
}

Kernel hand_made(const std::string& name, const std::vector<Parameter>& parameters,
                 const std::function<void(Builder&)>& trace, std::atomic<int>* compilations) {
  return {name, parameters, std::make_shared<HandMadeSource>(parameters, trace, compilations)};
}

Kernel scale_kernel(std::atomic<int>* compilations) {
  const Parameter factor{"factor", Parameter::Kind::scalar, f32, true, 2.0};
  const auto trace = [](Builder& b) {
    const ExprId n = b.op(Op::extent, 0, 0);
    const int y = b.output(f32, {n});
    b.plan.signature[y].may_alias = true;
    b.plan.flops = n;
    b.launch("scale", b.op(Op::div, b.op(Op::add, n, b.constant(63)), b.constant(64)), 64,
             {b.op(Op::address, 0), b.op(Op::scalar, 1), n, b.op(Op::address, y)});
  };
  return hand_made("scale", {{"x"}, factor}, trace, compilations);
}

Kernel total_kernel() {
  return hand_made("total", {{"x"}}, [](Builder& b) {
    const int y = b.output(f32, {});
    const ExprId sum = b.workspace("sum", b.constant(4), true);
    b.launch("accumulate", b.op(Op::extent, 0, 0), 1, {b.op(Op::address, 0), sum});
    const ExprId one = b.constant(1), one_as_f32 = b.constant(0x3f800000);
    b.launch("scale", one, 1, {sum, one_as_f32, one, b.op(Op::address, y)});
  });
}

Kernel like_input(const std::function<void(Builder&)>& more, std::atomic<int>* compilations) {
  const auto trace = [more](Builder& b) {
    std::vector<ExprId> shape;
    for (int axis = 0; axis < b.plan.signature[0].rank; ++axis) {
      shape.push_back(b.op(Op::extent, 0, axis));
    }
    b.output(b.plan.signature[0].dtype, shape);
    b.launch("k", b.constant(1), 32);
    if (more) more(b);
  };
  return hand_made("op", {{"x"}}, trace, compilations);
}

TensorView view_at(uintptr_t address, DType dtype, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>& strides) {
  TensorView view = row_major(reinterpret_cast<void*>(address), dtype, shape);
  std::copy(strides.begin(), strides.end(), view.strides.begin());
  return view;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TemporaryDirectory::TemporaryDirectory()
    : path(std::filesystem::temp_directory_path() / "kiln-test-XXXXXX") {
  if (mkdtemp(path.data()) == nullptr) throw Error("cannot make " + path);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

}  // namespace kiln::test
