#include <deque>
#include <random>

#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

using Kind = Parameter::Kind;
using Log = std::vector<std::string>;

/// Writes down what it is asked to do.
class RecordingDevice : public IdleDevice {
 public:
  bool is_simulator() const override { return simulates; }
  void* allocate(size_t bytes) override {
    log.push_back("allocate " + std::to_string(bytes));
    return IdleDevice::allocate(bytes);
  }
  void release(void*) noexcept override { log.emplace_back("release"); }
  void fill(void*, uint8_t, size_t bytes, void*) override {
    log.push_back("zero " + std::to_string(bytes));
  }
  detail::Function load(std::string_view, std::span<const char>, std::string_view entry,
                        uint32_t) override {
    return &entries.emplace_back(entry);
  }
  void encode_tensor_map(const detail::TensorMapSpec& spec, void* map) override {
    maps.push_back(spec);
    std::memcpy(map, static_cast<const void*>(&spec.address), sizeof spec.address);
  }
  bool move_tensor_map(void* map, void* address) override {
    if (moves_maps) std::memcpy(map, static_cast<const void*>(&address), sizeof address);
    return moves_maps;
  }
  void launch(detail::Function function, const detail::LaunchConfig& with, void** arguments,
              void* stream) override {
    log.push_back(*static_cast<const std::string*>(function) + " on " +
                  std::to_string(reinterpret_cast<uintptr_t>(stream)));
    config = with;
    for (size_t i = 0; i < words.size(); ++i) std::memcpy(&words[i], arguments[i], 8);
    for (const detail::Region& region : with.regions) {
      log.push_back(std::string(region.name) + (region.tensor.read_only ? " read" : " written") +
                    (region.written != nullptr && region.written->empty() ? " fresh" : ""));
      if (region.written != nullptr) region.written->resize(1);
    }
  }
  void fork(void*, std::span<void*> sides) override {
    for (size_t i = 0; i < sides.size(); ++i) sides[i] = reinterpret_cast<void*>(i + 1);
    log.emplace_back("fork");
  }
  void join(void*, std::span<void* const>) override { log.emplace_back("join"); }

  bool simulates = false, moves_maps = true;
  Log log;
  std::deque<std::string> entries;
  std::vector<detail::TensorMapSpec> maps;
  detail::LaunchConfig config;
  std::vector<int64_t> words;  ///< Size it to receive a launch's first arguments.
};

const TensorView x = view_at(0x1000, f32, {100}), y = view_at(0x9000, f32, {100});

TEST_CASE("arguments bind by position, by name and by default") {
  RecordingDevice device;
  device.words.resize(4);
  const Kernel scale = scale_kernel();
  scale(device, x, y);
  CHECK(device.words == std::vector<int64_t>{0x1000, 0x40000000, 100, 0x9000});
  CHECK(device.config.grid == std::array<uint32_t, 3>{2, 1, 1});
  scale(device, Named{"factor", 1}, y, Named{"x", x});
  CHECK(device.words == std::vector<int64_t>{0x1000, 0x3f800000, 100, 0x9000});

  device.log.clear();
  CHECK_ERROR("scale: 'x' is missing", scale(device));
  CHECK_ERROR("output 0 is missing: pass a f32[100]", scale(device, x));
  CHECK_ERROR("has 1 output, but 2", scale(device, x, y, y));
  CHECK_ERROR("passed by name", scale(device, x, 3.0, y));
  CHECK_ERROR("'x' must be a tensor, not an integer", scale(device, 1, y));
  CHECK_ERROR("'factor' must be a number, not a tensor", scale(device, x, y, Named{"factor", x}));
  CHECK_ERROR("no parameter 'k'; it takes x, factor", scale(device, x, y, Named{"k", 1}));
  CHECK_ERROR("given twice", scale(device, x, y, Named{"factor", 1}, Named{"factor", 2}));
  CHECK(device.log.empty());
}

TEST_CASE("a repeated call is launched as before, and one that differs is not taken for it") {
  RecordingDevice device, other;
  device.words.resize(4);
  const Kernel scale = scale_kernel();
  const auto changed = [](TensorView view, const std::function<void(TensorView&)>& change) {
    change(view);
    return view;
  };
  const auto after_repeats = [&](Stream stream, const auto&... arguments) {
    for (int i = 0; i < 4; ++i) scale(device, x, y, Named{"factor", 2});
    CHECK(device.words == std::vector<int64_t>{0x1000, 0x40000000, 100, 0x9000});
    scale(stream, arguments...);
  };
  const Named two{"factor", 2};
  after_repeats(Stream(device, reinterpret_cast<void*>(5)), x, y, two);
  CHECK(device.log.back() == "scale on 5");
  after_repeats(device, x, y, Named{"factor", 4});
  CHECK(device.words[1] == 0x40800000);
  after_repeats(device, x, view_at(0xa000, f32, {100}), two);
  CHECK(device.words[3] == 0xa000);
  after_repeats(other, x, y, two);
  CHECK(other.log == Log{"scale on 0"});
  CHECK_ERROR("no parameter 'factot'", after_repeats(device, x, y, Named{"factot", 2}));
  for (const TensorView& wrong :
       {changed(y, [](auto& v) { v.read_only = true; }), changed(y, [](auto& v) { v.device = 1; }),
        changed(y, [](auto& v) { v.dtype = i32; }), changed(y, [](auto& v) { v.rank = 0; }),
        changed(y, [](auto& v) { v.shape[0] = 96; }),
        changed(y, [](auto& v) { v.strides[0] = 0; })})
    CHECK_ERROR("output 0", after_repeats(device, x, wrong, two));

  // Each of these kernels takes the last one's place in memory.
  device.words.resize(1);
  for (int64_t number : {1, 2}) {
    const Kernel mapped = like_input([&](Builder& b) {
      b.plan.launches[0].tensor_maps = {{f32, b.op(Op::address, 0), {b.constant(100)}, {}, {4}}};
      b.plan.launches[0].arguments = {{true, 0}};
      b.plan.launches[0].grid[0] = b.constant(number);
    });
    device.maps.clear();
    for (int i = 0; i < 5; ++i) mapped(device, x, y);
    CHECK(device.maps.size() == 2);
    CHECK(device.words[0] == 0x1000);
    CHECK(device.config.grid[0] == number);
  }
}

TEST_CASE("a repeated call on other memory does what a first call there does") {
  const auto passing = [](Op op, int64_t operand) {
    return [=](Builder& b) {
      const ExprId in = b.op(Op::address, 0), out = b.op(Op::address, 1);
      b.plan.signature[1].may_alias = true;
      b.plan.launches[0].tensor_maps = {{f32,
                                         b.op(Op::sub, out, b.op(Op::bit_and, out, b.constant(15))),
                                         {b.constant(9)},
                                         {},
                                         {4}}};
      b.plan.launches[0].arguments = {
          {true, 0}, {false, in}, {false, b.op(op, in, b.constant(operand))}};
    };
  };
  std::mt19937 random(1);
  for (const auto& [op, operand, is_movable] : {std::tuple(Op::add, 64, true),
                                                {Op::bit_and, 15, true},
                                                {Op::bit_and, 255, false},
                                                {Op::shift_right, 4, false}}) {
    RecordingDevice device, fresh;
    device.words.resize(3), fresh.words.resize(3);
    const Kernel kernel = like_input(passing(op, operand));
    for (int i = 0; i < 400; ++i) {
      // Some are null, misaligned, overlapping or in place.
      const auto somewhere = [&] {
        return view_at(random() % 12 * 0xf0 + (random() % 16 == 0 ? 4 : 0), f32, {100});
      };
      const TensorView in = somewhere(), out = somewhere();
      device.moves_maps = i % 50 != 0;
      CHECK(error_of([&] { kernel(device, out, Named{"x", in}); }) ==
            error_of([&] { like_input(passing(op, operand))(fresh, in, out); }));
      CHECK(device.words == fresh.words);
    }
    CHECK((device.maps.size() < fresh.maps.size() / 2) == is_movable);
  }
}

TEST_CASE("a wrong tensor is named before any launch") {
  RecordingDevice device;
  std::atomic<int> compilations = 0;
  const Kernel scale = scale_kernel(&compilations);
  CHECK_ERROR("output 0 must be f32[100], not f16[100]",
              scale(device, x, view_at(0x9000, f16, {100})));
  CHECK_ERROR("not f32[100,1]", scale(device, x, view_at(0x9000, f32, {100, 1})));
  CHECK_ERROR("not f32[96]\n  x is f32[100]", scale(device, x, view_at(0x9000, f32, {96})));
  CHECK(compilations == 1);
  CHECK_ERROR("'x' is misaligned", scale(device, view_at(0x1002, f32, {100}), y));
  CHECK_ERROR("'x' has no memory", scale(device, view_at(0, f32, {100}), y));
  CHECK_ERROR("negative extent", scale(device, view_at(0x1000, f32, {-1}), y));
  CHECK_ERROR("past any memory", scale(device, view_at(0x1000, f32, {9}, {INT64_MAX}), y));
  TensorView other = y;
  other.read_only = true;
  CHECK_ERROR("output 0 is read-only", scale(device, x, other));
  other.device = 1;
  CHECK_ERROR("'x' is on GPU 1, but the kernel runs on GPU 0", scale(device, other, y));
  other.device = TensorView::host;
  CHECK_ERROR("output 0 is on the host", scale(device, x, other));
  other.rank = 9;
  CHECK_ERROR("'x' has 9 axes", scale(device, other, y));
  CHECK(device.log.empty());
}

TEST_CASE("only a kernel that says so works in place, and only on the very same view") {
  IdleDevice device;
  scale_kernel()(device, x, x);
  CHECK_ERROR("very same view", scale_kernel()(device, x, view_at(0x1010, f32, {100})));
  CHECK_ERROR("output 0 is written, but overlaps 'x'", like_input()(device, x, x));
  CHECK(device.launches == 1);
}

TEST_CASE("each scalar is passed in its parameter's encoding") {
  std::vector<Parameter> parameters;
  for (DType type : {i8, f16, f64, boolean, bf16, i64, u16, e4m3}) {
    parameters.push_back({std::string(name_of(type)), Kind::scalar, type});
  }
  const Kernel kernel = hand_made("op", parameters, [](Builder& b) {
    std::vector<ExprId> scalars;
    for (int i = 0; i < 8; ++i) scalars.push_back(b.op(Op::scalar, i));
    b.launch("k", b.constant(1), 1, scalars);
  });
  RecordingDevice device;
  device.words.resize(8);
  kernel(device, -3, 42.0, 1, true, 42, INT64_MAX - 1, 65535, 2.0F);
  CHECK(device.words == std::vector<int64_t>{-3, 0x5140, 0x3ff0000000000000, 1, 0x4228,
                                             INT64_MAX - 1, 65535, 0x40});
  CHECK_ERROR("fits i8, not 128", kernel(device, 128, 0, 0, 0, 0, 0, 0, 0));
  CHECK_ERROR("fits u16, not -1", kernel(device, 0, 0, 0, 0, 0, 0, -1, 0));
  CHECK_ERROR("'i64' must be an integer", kernel(device, 0, 0, 0, 0, 0, 0.5, 0, 0));
  CHECK_ERROR("true or false, not 2", kernel(device, 0, 0, 0, 2, 0, 0, 0, 0));
}

TEST_CASE("a variant is compiled for each class, constant and guard, and for no size") {
  std::atomic<int> compilations = 0;
  const Kernel kernel = hand_made(
      "op", {{"x"}, {"eps", Kind::real, f32, true, 0.0}, {"bias", Kind::tensor, f32, true}},
      [](Builder& b) {
        const bool is_short = b.choose(b.op(Op::less, b.op(Op::extent, 0, 0), b.constant(1000)));
        b.launch(is_short ? "short" : "long", b.constant(1), 32);
      },
      &compilations);
  RecordingDevice device;
  const auto compiles = [&](const auto&... arguments) {
    const int before = compilations;
    kernel(device, arguments...);
    return compilations > before;
  };
  CHECK(compiles(x));
  CHECK_FALSE(compiles(view_at(0x5000, f32, {996})));
  CHECK(compiles(view_at(0x5000, f32, {1000})));
  CHECK_FALSE(compiles(x, Named{"eps", 0}, Named{"bias", {}}));
  CHECK(device.log == Log{"short on 0", "short on 0", "long on 0", "short on 0"});
  CHECK(compiles(view_at(0x5004, f32, {100})));
  CHECK(compiles(view_at(0x5000, i32, {100})));
  CHECK(compiles(x, Named{"eps", -0.0}));
  CHECK(compiles(x, Named{"bias", y}));
  CHECK(kernel.variant("sm_80", call_with(x))->target == "sm_80");
  device.simulates = true;  // The simulator wants the tracer's slower checks.
  CHECK(compiles(x));
}

TEST_CASE("a failed compilation is not remembered, and a kernel cannot call itself") {
  bool broken = true;
  IdleDevice device;
  const Kernel* self = nullptr;
  const Kernel kernel = like_input([&](Builder&) {
    if (broken) (*self)(device, x, y);
  });
  self = &kernel;
  CHECK_ERROR("calls itself", kernel(device, x, y));
  broken = false;
  kernel(device, x, y);
  CHECK(device.launches == 1);
}

TEST_CASE("queries need no outputs and no memory") {
  const Kernel kernel = hand_made("op", {{"x"}}, [](Builder& b) {
    const ExprId n = b.op(Op::sub, b.op(Op::extent, 0, 0), b.constant(2));
    b.plan.requirements.push_back({b.op(Op::less, n, b.constant(50)), "op.cpp:3: too long"});
    const int first = b.output(bf16, {n, b.constant(3)});
    b.output(i64, {b.op(Op::mul, b.op(Op::extent, first, 0), b.op(Op::stride, first, 0))});
    b.workspace("partial", b.op(Op::mul, b.op(Op::sm_count), b.constant(100)), false);
    b.plan.bytes = n;
  });
  IdleDevice device;
  const auto call = call_with(row_major(nullptr, f32, {12}));
  const std::vector<TensorView> outputs = kernel.outputs("sm_80", call);
  REQUIRE(outputs.size() == 2);
  CHECK(describe(outputs[0]) == "bf16[10,3]");
  CHECK(describe(outputs[1]) == "i64[30]");
  CHECK(kernel.workspace_bytes(device, call) == 768);
  CHECK(kernel.work(device, call).bytes == 10);
  CHECK_FALSE(kernel.work(device, call).flops);
  CHECK(kernel.ir("sm_86", call) == "for sm_86");
  CHECK_ERROR("op.cpp:3: too long\n  x is f32[100]", kernel.outputs(device, call_with(x)));
  CHECK_ERROR("output 0 would be bf16[-1,3]",
              kernel.outputs(device, call_with(row_major(nullptr, f32, {1}))));
}

TEST_CASE("prepare compiles and loads, so that the call does neither") {
  std::atomic<int> compilations = 0;
  const Kernel scale = scale_kernel(&compilations);
  RecordingDevice device;
  scale.prepare(device, call_with(row_major(nullptr, f32, {100})));
  CHECK((compilations == 1 && device.entries.size() == 1 && device.log.empty()));
  scale(device, x, y);
  CHECK((compilations == 1 && device.entries.size() == 1));
}

TEST_CASE("workspace is allocated on the stream, or is the caller's, and is zeroed by the plan") {
  const Kernel kernel = like_input([](Builder& b) {
    const ExprId plain = b.workspace("plain", b.constant(300), false);
    b.plan.launches[0].arguments = {{false, plain},
                                    {false, b.workspace("flags", b.constant(4), true)}};
  });
  RecordingDevice device;
  device.words.resize(2);
  kernel(device, x, y);
  CHECK(device.log == Log{"allocate 768", "zero 256", "k on 0", "release"});
  device.log.clear();
  const auto at = [](uintptr_t address, size_t bytes) {
    return WorkspaceView{reinterpret_cast<void*>(address), bytes};
  };
  kernel(device, x, y, at(0x20000, 768));
  CHECK(device.words == std::vector<int64_t>{0x20100, 0x20000});
  CHECK_ERROR("has 767 bytes, but needs 768", kernel(device, x, y, at(0x20000, 767)));
  CHECK_ERROR("aligned to 256", kernel(device, x, y, at(0x20010, 768)));
  CHECK_ERROR("workspace overlaps 'x'", kernel(device, x, y, at(0xe00, 768)));
  CHECK(device.log == Log{"zero 256", "k on 0"});
}

TEST_CASE("the simulator is told what each launch may touch") {
  RecordingDevice device;
  device.simulates = true;
  like_input([](Builder& b) {
    b.workspace("partial", b.constant(8), false);
    b.launch("second", b.constant(1), 32);
  })(device, x, y);
  CHECK(device.log == Log{"allocate 256", "k on 0", "x read", "output 0 written",
                          "partial written fresh", "second on 0", "x read", "output 0 written",
                          "partial written", "release"});
  device.log.clear();
  scale_kernel()(device, x, x);
  CHECK(device.log == Log{"scale on 0", "x written", "output 0 written"});
}

TEST_CASE("empty grids are skipped, and a grid past the limits stops the whole call") {
  RecordingDevice device;
  const auto with_grid = [&](int axis, int64_t blocks, int cluster = 1) {
    like_input([=](Builder& b) {
      const ExprId extent = b.constant(blocks);
      detail::Launch& launch = b.launch("second", b.op(Op::resident_blocks, 0), 32);
      launch.grid[axis] = extent;
      launch.cluster[0] = cluster;
    })(device, x, y);
  };
  CHECK_ERROR("65536 blocks in y", with_grid(1, 65536));
  CHECK_ERROR("2147483648 blocks in x", with_grid(0, int64_t{1} << 31));
  CHECK_ERROR("-1 blocks in z", with_grid(2, -1));
  CHECK_ERROR("clusters of 2", with_grid(0, 3, 2));
  with_grid(2, 0);
  CHECK(device.log == Log{"k on 0"});
  with_grid(1, 65535, 2);
  CHECK(device.config.grid == std::array<uint32_t, 3>{12, 65535, 1});
}

TEST_CASE("side-by-side launches fork and join") {
  RecordingDevice device;
  like_input([](Builder& b) {
    for (const char* entry : {"a", "b", "c", "d"}) b.launch(entry, b.constant(1), 32);
    b.plan.launches[2].beside_previous = b.plan.launches[3].beside_previous = true;
  })(device, x, y);
  CHECK(device.log == Log{"k on 0", "fork", "a on 0", "b on 1", "c on 2", "join", "d on 0"});
}

TEST_CASE("tensor maps follow the call, and their rules are checked") {
  const Kernel kernel = like_input([](Builder& b) {
    const ExprId pitch = b.op(Op::mul, b.op(Op::stride, 0, 0), b.constant(2));
    b.plan.launches[0].tensor_maps = {{f16,
                                       b.op(Op::address, 0),
                                       {b.op(Op::extent, 0, 1), b.op(Op::extent, 0, 0)},
                                       {pitch},
                                       {64, 8},
                                       128}};
  });
  RecordingDevice device;
  const auto call = [&](const TensorView& input) {
    kernel(device, input, view_at(0x100000, f16, {input.shape[0], input.shape[1]}));
  };
  call(view_at(0x1000, f16, {5, 70}, {72, 1}));
  call(view_at(0x1000, f16, {1, 70}, {3, 1}));
  call(view_at(0x1002, f16, {128, 0}, {1, 1}));
  REQUIRE(device.maps.size() == 3);
  CHECK(device.maps[2].extents[0] == 1);  // A map cannot be empty.
  CHECK(device.maps[0].extents == std::array<uint64_t, 5>{70, 5});
  CHECK(device.maps[0].byte_strides[0] == 144);
  CHECK(device.maps[1].byte_strides[0] == 0);
  CHECK_ERROR("multiples of 16 bytes", call(view_at(0x1000, f16, {5, 70})));
  CHECK_ERROR("aligned to 16", call(view_at(0x1002, f16, {5, 72})));
  CHECK(device.log.size() == 3);
}

TEST_CASE("a plan that is out of range or past a limit is refused") {
  IdleDevice device;
  const auto with = [&](const std::function<void(Builder&)>& more) {
    like_input(more)(device, x, y);
  };
  CHECK_ERROR("refers to a later one", with([](Builder& b) { b.op(Op::add, 0, 99); }));
  CHECK_ERROR("axis that does not exist", with([](Builder& b) { b.op(Op::extent, 0, 1); }));
  CHECK_ERROR("a guard may not depend on the device",
              with([](Builder& b) { b.plan.guards = {b.op(Op::sm_count)}; }));
  CHECK_ERROR("the most is 8192", with([](Builder& b) { b.plan.expressions.resize(8193); }));
}

}  // namespace
}  // namespace kiln::test
