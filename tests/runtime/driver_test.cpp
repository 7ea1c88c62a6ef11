#include <sys/wait.h>
#include <unistd.h>

#include <bitset>
#include <catch2/generators/catch_generators.hpp>
#include <cstdlib>

#include "runtime/bundle.h"
#include "runtime/c_api.h"
#include "tests/runtime/check.h"
#include "tests/runtime/stand_in_driver.h"

namespace {
thread_local int allocations = 0;
}

KILN_API void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
KILN_API void operator delete(void* memory) noexcept { std::free(memory); }
KILN_API void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace kiln::test {
namespace {

using Log = std::vector<std::string>;

const TensorView x = view_at(0x1000, bf16, {5, 64}), y = view_at(0x9000, bf16, {5, 64});

struct Fixture {
  Fixture() {
    stand_in() = {};
    set_stand_in_context(-1);
  }

  Log& log = stand_in().log;
};

CUstream_st* stream(uintptr_t number) { return reinterpret_cast<CUstream_st*>(number); }

TensorView on(int ordinal, TensorView view) {
  view.device = ordinal;
  return view;
}

Kernel everything() {
  return like_input([](Builder& b) {
    const ExprId blocks = b.op(Op::resident_blocks, 0);
    const detail::TensorMap map{bf16,
                                b.op(Op::address, 0),
                                {b.op(Op::extent, 0, 1), b.op(Op::extent, 0, 0)},
                                {b.constant(128)},
                                {64, 8},
                                128};
    b.workspace("flags", b.constant(4), true);
    detail::Launch& launch = b.plan.launches[0];
    launch.grid[0] = blocks;
    launch.cluster[0] = 8;
    launch.shared_bytes = 100000;
    launch.cooperative = launch.dependent = true;
    launch.tensor_maps = {map};
    b.launch("beside", b.op(Op::resident_blocks, 1), 256).beside_previous = true;
  });
}

TEST_CASE_METHOD(Fixture, "the driver receives each part of a plan") {
  everything()(stream(7), view_at(0x3000, bf16, {5, 64}), y);
  CHECK(log == Log{"allow 100000 shared", "allocate 256 on 7", "zero 256 on 7", "fork",
                   "map 64x5 pitch 128 box 64x8",
                   "launch 120/8 x 32, 100000 shared cooperative dependent on GPU 0, stream 7",
                   "launch 528/1 x 256, 0 shared on GPU 0, stream 100", "join", "free on 7"});
}

TEST_CASE_METHOD(Fixture, "a tensor map is made again only when it differs") {
  const Kernel kernel = everything();
  for (const int64_t rows : {6, 6, 7}) {
    kernel(gpu(), view_at(0x1000, bf16, {rows, 64}), view_at(0x9000, bf16, {rows, 64}));
  }
  kernel(gpu(), view_at(0x2000, bf16, {7, 64}), view_at(0x9000, bf16, {7, 64}));
  std::erase_if(log, [](const std::string& line) { return !line.starts_with("map"); });
  CHECK(log == Log{"map 64x6 pitch 128 box 64x8", "map 64x7 pitch 128 box 64x8",
                   "map 64x7 pitch 128 box 64x8"});
}

TEST_CASE_METHOD(Fixture, "a repeated call moves its tensor map") {
  const Kernel kernel = like_input([](Builder& b) {
    b.plan.launches[0].tensor_maps = {{bf16,
                                       b.op(Op::address, 0),
                                       {b.constant(64), b.constant(5)},
                                       {b.constant(128)},
                                       {64, 8},
                                       128}};
    b.plan.launches[0].arguments = {{true, 0}};
  });
  for (int i = 0; i < 2; ++i) kernel(gpu(), x, y);
  log.clear();
  kernel(gpu(), view_at(0x5000, bf16, {5, 64}), y);
  CHECK(log == Log{"move map to 0x5000", "launch 1/1 x 32, 0 shared on GPU 0, stream 0"});
}

TEST_CASE_METHOD(Fixture, "a side stream that a capture holds is not used outside it") {
  const Kernel kernel = everything();
  capture_stand_in_stream(stream(7));
  kernel(stream(7), x, y);
  kernel(stream(8), x, y);
  capture_stand_in_stream(nullptr);
  CHECK(stand_in().launches == 4);
}

TEST_CASE_METHOD(Fixture, "work runs in the caller's context, or else on the tensors' GPU") {
  const Kernel kernel = like_input([](Builder& b) { b.plan.launches[0].dependent = true; });
  kernel(stream(0), on(1, x), y);
  CHECK(stand_in_context() == 1);
  CHECK_ERROR("'x' is on GPU 0, but the kernel runs on GPU 1", kernel(stream(0), on(0, x), y));
  kernel(gpu(0), on(0, x), y);
  CHECK(stand_in_context() == 1);
  CHECK(log == Log{"launch 1/1 x 32, 0 shared on GPU 1, stream 0",
                   "launch 1/1 x 32, 0 shared dependent on GPU 0, stream 0"});
  CHECK(gpu(1).target() == "sm_80");
  CHECK_ERROR("no GPU 2: the driver finds 2", gpu(2));
}

TEST_CASE_METHOD(Fixture, "a grid is sized for the SMs that its stream's context has") {
  const Kernel kernel = like_input([](Builder& b) {
    b.plan.launches[0].grid[0] = b.op(Op::sm_count);
    b.launch("resident", b.op(Op::resident_blocks, 1), 256).cooperative = true;
  });
  const auto expect = [&](int context, int on, int sms) {
    set_stand_in_context(context);
    log.clear();
    kernel(stream(on), x, y);
    const std::string place = " on GPU 0, stream " + std::to_string(on);
    CHECK(log ==
          Log{"launch " + std::to_string(sms) + "/1 x 32, 0 shared" + place,
              "launch " + std::to_string(4 * sms) + "/1 x 256, 0 shared cooperative" + place});
    CHECK(stand_in_context() == context);
  };
  stand_in().hides_green_contexts = GENERATE(false, true);
  expect(0, 0, 132);
  expect(green_context, 0, 8);
  expect(0, green_stream, 8);
  expect(limited_context, 0, 20);
  expect(0, 7, 132);
}

TEST_CASE_METHOD(Fixture, "a call is not replayed in a context of another size") {
  const Kernel kernel =
      like_input([](Builder& b) { b.plan.launches[0].grid[0] = b.op(Op::sm_count); });
  for (int i = 0; i < 3; ++i) kernel(stream(7), x, y);
  kernel(stream(green_stream), x, y);
  CHECK(log.back() == "launch 8/1 x 32, 0 shared on GPU 0, stream 9");
}

Kernel widest_clusters() {
  return like_input([](Builder& b) {
    const int blocks = b.max_cluster == 0 ? 12 : b.max_cluster;
    b.plan.launches[0].cluster[0] = blocks;
    b.plan.launches[0].grid[0] = b.constant(blocks);
  });
}

TEST_CASE_METHOD(Fixture, "a GPU that refuses a cluster gets a variant with a narrower one") {
  using enum StandIn::Narrow;
  stand_in().narrow = GENERATE(by_attribute, by_largest_size, by_occupancy, by_error);
  BundleWriter writer;
  writer.add(widest_clusters(), "sm_90a", call_with(x), BundleWriter::Branches::taken);
  widest_clusters()(gpu(), x, y);
  parse_bundle(writer.bytes())["op"](gpu(), x, y);
  CHECK(log == Log(2, "launch 8/8 x 32, 0 shared on GPU 0, stream 0"));
  CHECK_ERROR("Stand-in 0 does not take clusters of 16",
              like_input([](Builder& b) { b.plan.launches[0].cluster[0] = 16; })(gpu(), x, y));
}

TEST_CASE_METHOD(Fixture, "a green context's narrow clusters are its own") {
  const Kernel kernel = widest_clusters();
  for (const int on : {green_stream, 7, green_stream}) kernel(stream(on), x, y);
  CHECK(log == Log{"launch 8/8 x 32, 0 shared on GPU 0, stream 9",
                   "launch 12/12 x 32, 0 shared on GPU 0, stream 7",
                   "launch 8/8 x 32, 0 shared on GPU 0, stream 9"});
}

TEST_CASE_METHOD(Fixture, "each launch loads its own cubin, if it has one") {
  like_input([](Builder& b) {
    b.launch("second", b.constant(1), 32);
    b.variant.cubins = {"first's", "second's"};
  }).prepare(gpu(), call_with(x));
  CHECK(log == Log{"load first's", "load second's"});
}

TEST_CASE_METHOD(Fixture, "an image is loaded once, however many handles use it") {
  const auto with_cubin = [](Builder& b) { b.variant.cubins = {"once"}; };
  for (int i = 0; i < 2; ++i) like_input(with_cubin).prepare(gpu(), call_with(x));
  CHECK(log == Log{"load once"});
}

TEST_CASE_METHOD(Fixture, "a launch allocates nothing, from C++ or from C") {
  const Kernel kernel = everything();
  BundleWriter writer;
  writer.add(scale_kernel(), "sm_90a", call_with(view_at(0, f32, {64})));
  const std::string bytes = writer.bytes();
  kiln_module* module = nullptr;
  const kiln_kernel* scale = nullptr;
  REQUIRE(kiln_parse_bundle(bytes.data(), bytes.size(), &module) == KILN_OK);
  REQUIRE(kiln_find_kernel(module, "scale", &scale) == KILN_OK);
  const kiln_argument vector{.kind = KILN_TENSOR, .tensor = {x.data, KILN_F32, 1, {64}, {1}}};
  const std::array arguments{vector, vector, kiln_argument{"factor", KILN_REAL, 0, 3.0}};

  stand_in().logging = false;
  std::array<int, 2> counts{};
  for (int& count : counts) {
    allocations = 0;
    kernel(stream(7), x, y);
    kiln_launch(scale, nullptr, nullptr, arguments.data(), arguments.size(), nullptr, 0);
    count = allocations;
  }
  CHECK(counts[0] > 0);
  CHECK(counts[1] == 0);
  CHECK(stand_in().launches == 6);
  kiln_free_module(module);
}

TEST_CASE_METHOD(Fixture, "the driver's refusals are named") {
  CHECK_ERROR("out of memory", Array(gpu(), f32, {8}));
  CHECK_ERROR("too old for this kernel",
              like_input([](Builder& b) { b.variant.ptx = "too new"; })(gpu(), x, y));
  CHECK_ERROR(
      "needs 300000 bytes of shared memory; Stand-in 0 has 232448",
      like_input([](Builder& b) { b.plan.launches[0].shared_bytes = 300000; })(gpu(), x, y));
  const Kernel kernel = like_input();
  kernel(gpu(), x, y);
  stand_in().sticky_error = 700;
  CHECK_ERROR("earlier work on the GPU failed: a stand-in's error (CUDA_ERROR_ILLEGAL_ADDRESS)",
              kernel(gpu(), x, y));
}

TEST_CASE_METHOD(Fixture, "a batch is timed after one launch that is not") {
  const Kernel kernel = like_input();
  CHECK(gpu().time([&] { kernel(gpu(), x, y); }, 4) == 0.5e-3);
  CHECK(stand_in().launches == 5);
  const detail::Card card = gpu().card().value();
  CHECK((card.l2_bytes == 50 << 20 && card.hertz == 2e9 && card.bytes_a_second == 3.2e12));
}

TEST_CASE_METHOD(Fixture, "use after fork is named") {
  const Kernel kernel = like_input();
  Device& device = gpu();
  kernel(device, x, y);
  const pid_t child = fork();
  if (child == 0) {
    const std::string error = error_of([&] { kernel(device, x, y); });
    _exit(error.starts_with("CUDA cannot be used after a fork") && !has_gpu() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(has_gpu());
}

// The driver is opened once, so each of these has a process of its own.

TEST_CASE_METHOD(Fixture, "an old driver is named", "[.cuda-11]") {
  stand_in().version = 11080;
  CHECK_FALSE(has_gpu());
  CHECK_ERROR("too old: it supports CUDA 11.8, and Kiln needs 12.0", gpu());
}

TEST_CASE_METHOD(Fixture, "a driver older than the assembler is given PTX", "[.cuda-12]") {
  stand_in().version = 12080;
  like_input([](Builder& b) {
    b.variant.ptx = "ptx";
    b.variant.cubins = {"c"};
  }).prepare(gpu(), call_with(x));
  CHECK(log == Log{"load ptx"});
}

TEST_CASE_METHOD(Fixture, "what an old driver lacks is refused by name", "[.cuda-12]") {
  stand_in().version = 12080;
  const auto load = [](const char* ptx) {
    like_input([=](Builder& b) { b.variant.ptx = ptx; }).prepare(gpu(), call_with(x));
  };
  load(".version 8.7\n");
  CHECK_ERROR("k needs a driver for CUDA 12.9 (PTX 8.8)\n  this NVIDIA driver supports CUDA 12.8",
              load(".version 8.8\n"));
  CHECK_ERROR("a.cpp:3: Feature 'new' needs a driver for CUDA 13.0 (PTX 9.0)",
              load("\n.version 9.0 // for a.cpp:3: Feature 'new'\n.target sm_90a"));
  CHECK(log == Log{"load .version 8.7\n"});
}

TEST_CASE_METHOD(Fixture, "without memory pools, workspace outlasts its launch", "[.no-pools]") {
  stand_in().pools = false;
  const Kernel kernel = like_input([](Builder& b) { b.workspace("w", b.constant(4), false); });
  kernel(stream(7), x, y);
  CHECK(log ==
        Log{"allocate 256", "launch 1/1 x 32, 0 shared on GPU 0, stream 7", "wait for 7", "free"});
  capture_stand_in_stream(stream(7));
  CHECK_ERROR("GPU 0 has no memory pools, so a graph cannot allocate", kernel(stream(7), x, y));
  kernel(stream(7), x, y, WorkspaceView{reinterpret_cast<void*>(0x20000), 256});
  CHECK(stand_in().launches == 2);
}

/// How many bits Kiln clears in the driver's map of so many rows of 128 bytes, once made and moved.
size_t cleared_bits(uint64_t rows) {
  alignas(64) std::bitset<1024> map;
  gpu().encode_tensor_map({bf16, 2, x.data, {64, rows}, {128}, {64, 8}, 128}, &map);
  const std::bitset<1024> made = map;
  CHECK(gpu().move_tensor_map(&map, y.data));
  CHECK(map == made);
  CHECK((map.all() || !map[85]));
  return (~map).count();
}

TEST_CASE_METHOD(Fixture, "Hopper's tiled maps are left as the driver made them") {
  CHECK(cleared_bits(1023) == 0);
}

TEST_CASE_METHOD(Fixture, "a faulty driver's small maps are mended", "[.blackwell-13-3]") {
  stand_in().major = 10;
  stand_in().version = 13030;
  CHECK(cleared_bits(1023) == 1);
  CHECK(cleared_bits(1024) == 0);
}

TEST_CASE_METHOD(Fixture, "a later driver's maps are left as they are", "[.blackwell-13-4]") {
  stand_in().major = 10;
  stand_in().version = 13040;
  CHECK(cleared_bits(1023) == 0);
}

}  // namespace
}  // namespace kiln::test
