#include "runtime/tune.h"

#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <cstdlib>
#include <fstream>

#include "runtime/bundle.h"
#include "runtime/internal/files.h"
#include "runtime/internal/knobs.h"
#include "runtime/profile.h"
#include "runtime/sim/simulator.h"
#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

using Outcome = Trial::Outcome;

/// The simulator, with a clock by which blocks of `best` threads are the fastest.
class TimedDevice : public IdleDevice {
 public:
  std::string name() const override { return card_name; }
  int ordinal() const override { return TensorView::host; }
  void* allocate(size_t bytes) override { return inner_->allocate(bytes); }
  void release(void* memory) noexcept override { inner_->release(memory); }
  void upload(void* to, const void* from, size_t bytes) override {
    inner_->upload(to, from, bytes);
  }
  void download(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void fill(void* to, uint8_t byte, size_t bytes, void* on) override {
    inner_->fill(to, byte, bytes, on);
  }
  detail::Function load(std::string_view ptx, std::span<const char> cubin, std::string_view entry,
                        uint32_t shared_bytes) override {
    return inner_->load(ptx, cubin, entry, shared_bytes);
  }
  void launch(detail::Function function, const detail::LaunchConfig& config, void** arguments,
              void* stream) override {
    threads = static_cast<int>(config.block[0]);
    inner_->launch(function, config, arguments, stream);
  }
  std::optional<detail::Card> card() const override { return detail::Card{1024, 1e9, 1e12}; }
  double time(const std::function<void()>& launch_once, int) override {
    launch_once();
    return 1e-6 * (10 + std::abs(threads - best));
  }

  std::string card_name = "first card";
  int best = 128, threads = 0;

 private:
  std::unique_ptr<Device> inner_ = make_simulator({.checks = false});
};

int64_t tunable(std::string_view name, const std::vector<int64_t>& candidates,
                std::optional<int64_t> untuned = {}) {
  return detail::Knobs::ask(name, candidates, untuned);
}

/// Doubles a vector, in blocks of as many threads as `pick` gives.
Kernel doubling(const std::function<int64_t(Builder&)>& pick) {
  const Parameter factor{"factor", Parameter::Kind::scalar, f32, true, 2.0};
  return hand_made("doubling", {{"x"}, factor}, [=](Builder& b) {
    const ExprId n = b.op(Op::extent, 0, 0);
    const int y = b.output(f32, {n});
    const int64_t threads = pick(b);
    // Blocks of 96 leave out the ragged end.
    const ExprId padded = b.op(Op::add, n, b.constant(threads == 96 ? 0 : threads - 1));
    b.launch("scale", b.op(Op::div, padded, b.constant(threads)), static_cast<int>(threads),
             {b.op(Op::address, 0), b.op(Op::scalar, 1), n, b.op(Op::address, y)});
    b.plan.flops = n;
    b.plan.bytes = b.op(Op::mul, n, b.constant(8));
  });
}

Kernel doubling(const std::vector<int64_t>& candidates = {32, 64, 128, 256}) {
  return doubling([=](Builder&) { return tunable("threads", candidates); });
}

struct Fixture {
  Fixture() { setenv("KILN_TUNING_FILE", file.c_str(), 1); }
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;
  ~Fixture() { unsetenv("KILN_TUNING_FILE"); }

  Tuning tune_for(const Kernel& kernel, int64_t length, TuneOptions options = {}) {
    options.seconds = 0;
    return tune(kernel, device, call_with(row_major(nullptr, f32, {length})), options);
  }
  int threads_for(const Kernel& kernel, int64_t length) {
    const Array x(device, f32, {length}, std::vector<float>(length, 3));
    const Array y = run(kernel, device, x)[0];
    CHECK(y.floats() == std::vector<float>(length, 6));
    return device.threads;
  }

  TemporaryDirectory folder;
  std::string file = folder.path + "/new/winners.tsv";
  TimedDevice device;
};

TEST_CASE_METHOD(Fixture, "a configuration that is wrong anywhere in a large result cannot win") {
  const int64_t place = GENERATE(20'000, 1'070'001, 2'097'000);
  const Parameter factor{"factor", Parameter::Kind::scalar, f32, true, 2.0};
  const Kernel kernel = hand_made("patch", {{"x"}, factor}, [=](Builder& b) {
    const ExprId y = b.op(Op::address, b.output(f32, {b.constant(1 << 21)}));
    b.launch("scale", b.constant(1), static_cast<int>(tunable("threads", {32, 128})),
             {b.op(Op::address, 0), b.op(Op::scalar, 1), b.constant(33),
              b.op(Op::add, y, b.constant(4 * place))});
  });
  const Tuning tuning = tune_for(kernel, 64);
  CHECK(tuning.trials[1].outcome == Outcome::wrong);
  CHECK(tuning.trials[1].reason.ends_with("at offset " + std::to_string(place + 32)));
}

TEST_CASE_METHOD(Fixture, "a winner serves its class of sizes, in every handle and in bundles") {
  const Kernel kernel = doubling();
  CHECK(threads_for(kernel, 300) == 32);
  const Tuning tuning = tune_for(kernel, 300);
  CHECK(describe(tuning.trials[tuning.winner.value()].configuration) == "threads=128");
  device.best = 250;
  tune_for(kernel, 2000);

  BundleWriter writer;
  writer.add(doubling(), "sm_90a", call_with(row_major(nullptr, f32, {8})));
  for (const Kernel& handle : {kernel, doubling(), parse_bundle(writer.bytes())["doubling"]}) {
    std::vector<int> threads;
    for (const int length : {256, 260, 512, 516, 1028, 2048, 2052}) {
      threads.push_back(threads_for(handle, length));
    }
    CHECK(threads == std::vector{32, 128, 128, 32, 256, 256, 32});
  }
  CHECK(threads_for(kernel, 301) == 32);  // Another alignment is other code.
  CHECK(threads_for(kernel.with({{"threads", 64}}), 300) == 64);
}

TEST_CASE_METHOD(Fixture, "a card prefers its own winner, and else takes the latest") {
  tune_for(doubling(), 300);
  device.card_name = "second\tcard";
  CHECK(threads_for(doubling(), 300) == 128);
  device.best = 64;
  tune_for(doubling(), 300);
  CHECK(threads_for(doubling(), 300) == 64);
  device.card_name = "first card";
  CHECK(threads_for(doubling(), 300) == 128);
}

TEST_CASE_METHOD(Fixture, "a winner that no longer fits gives way to the untuned code") {
  tune_for(doubling(), 384);
  CHECK(threads_for(doubling({64, 256}), 384) == 64);
  const auto throwing = [](Builder&) {
    if (tunable("threads", {32, 128}) == 128) throw Error("too large");
    return 32;
  };
  CHECK(threads_for(doubling(throwing), 384) == 32);
  const Kernel whole_blocks = doubling([](Builder& b) {
    const int64_t threads = tunable("threads", {32, 128});
    const ExprId rest = b.op(Op::rem, b.op(Op::extent, 0, 0), b.constant(threads));
    b.plan.requirements.push_back({b.op(Op::equal, rest, b.constant(0)), "not whole blocks"});
    return threads;
  });
  CHECK(threads_for(whole_blocks, 384) == 128);
  CHECK(threads_for(whole_blocks, 320) == 32);
  CHECK(error_of([&] { threads_for(whole_blocks, 300); }).starts_with("not whole blocks"));
}

TEST_CASE_METHOD(Fixture, "version 1 of the file is read, past damaged and newer lines") {
  file = folder.path + "/kept.tsv";
  setenv("KILN_TUNING_FILE", file.c_str(), 1);
  std::ofstream(file) << "1\tdoubling\tsm_90a\tcard\tf32+0,300:1 2\tthreads=64\t1e-05\tend\r\n"
                         "2\tdoubling\tsm_90a\tcard\tf32+0,300:1 2\tthreads=256\t1e-05\tend\n"
                         "1\tdoubling\tsm_80\tcard\tf32+0,300:1 2\tthreads=256\t1e-05\tend\n"
                         "1\tdoubling\tsm_90a\tcard\tf32+0,-300:1 2\tthreads=256\t1e-05\tend\n"
                         "1\tdoubling\tsm_90a\tcard\tf32+0,300:1 2 2\tthreads=256\t1e-05\tend\n"
                         "1\tdoubling\tsm_90a\tcard\tf32+0,300:1 2\tthreads=256\t1";
  CHECK(threads_for(doubling(), 300) == 64);
  tune_for(doubling(), 300);
  CHECK(threads_for(doubling(), 300) == 128);
}

TEST_CASE_METHOD(Fixture, "the space is what the traces reach, and each loss has its reason") {
  device.best = 96;
  const Kernel kernel = doubling([](Builder& b) -> int64_t {
    if (tunable("wide", {0, 1}) == 0) return tunable("threads", {64, 96, 64}, 32);
    const int64_t warps = tunable("warps", {8, 16, 64});
    if (warps == 64) throw Error("too many warps\n  and advice");
    if (warps == 16) b.variant.resources = {{"scale", 255, 400}};
    return 32 * warps;
  });
  std::vector<std::string> seen;
  const Tuning tuning =
      tune_for(kernel, 100, {.progress = [&](const Trial& t, size_t, size_t) {
                 seen.push_back(describe(t.configuration) + " " + t.reason.substr(0, 20));
               }});
  CHECK(seen == std::vector<std::string>{
                    "wide=0 threads=32 ", "wide=1 warps=8 ", "wide=0 threads=64 ",
                    "wide=0 threads=96 output 0 has 0, not ",
                    "wide=1 warps=16 it spills 400 bytes ", "wide=1 warps=64 too many warps"});
  CHECK(tuning.trials[3].outcome == Outcome::wrong);
  CHECK(tuning.winner == 2);
}

TEST_CASE_METHOD(Fixture, "tuning names what it cannot do") {
  const auto never = [](Builder&) -> int64_t {
    tunable("threads", {32, 64});
    throw Error("too large");
  };
  CHECK(error_of([&] { tune_for(doubling(never), 8); }) ==
        "doubling: none of its 2 configurations fits\n  threads=32: too large");
  const auto vast = [](Builder&) {
    for (const char* name : {"a", "b", "c", "d", "e", "f"}) tunable(name, {1, 2, 3, 4});
    return 32;
  };
  CHECK(error_of([&] { tune_for(doubling(vast), 8); }).ends_with("more than 1024 configurations"));
  CHECK(error_of([&] {
          tune_for(doubling({96}), 100, {.reference = doubling()});
        }).starts_with("doubling: none of its 1 configurations is right"));
  CHECK(error_of([&] { threads_for(doubling().with({{"threads", 7}}), 8); }) ==
        "the tunable 'threads' cannot be 7; its candidates are 32 64 128 256");
  CHECK(error_of([&] { threads_for(doubling().with({{"tile", 7}}), 8); }) ==
        "doubling has no tunable 'tile' for this call; it has threads");
  CHECK(error_of([&] { detail::read_whole_file(file); }) != "no error");
}

TEST_CASE_METHOD(Fixture, "tuning leaves no mark in the caller's tensors") {
  const bool sum_is_input = GENERATE(false, true);
  std::vector<Parameter> parameters = {{"x"}};
  if (sum_is_input) parameters.push_back({"sum"});
  const Kernel kernel = hand_made("count", parameters, [&](Builder& b) {
    if (!sum_is_input) b.output(f32, {b.constant(1)});
    b.plan.signature[1].written = true;
    tunable("unused", {1, 2, 3});
    b.launch("accumulate", b.op(Op::extent, 0, 0), 1, {b.op(Op::address, 0), b.op(Op::address, 1)});
  });
  const Array ones(device, f32, {120}, std::vector<float>(120, 1)), sum(device, f32, {1}, {0});
  const Tuning tuning = tune(kernel, device, call_with(ones, sum), {.seconds = 0});
  CHECK(std::ranges::count(tuning.trials, Outcome::right, &Trial::outcome) == 3);
  kernel(device, ones, sum);
  CHECK(sum.floats() == std::vector{120.0F});
}

TEST_CASE_METHOD(Fixture, "the simulator checks each configuration, and stores none") {
  const Tuning tuning = tune(doubling({32, 96}), simulator(), call_with(view_at(0, f32, {100})));
  CHECK(tuning.trials[0].outcome == Outcome::right);
  CHECK(tuning.trials[1].outcome == Outcome::wrong);
  CHECK((!tuning.winner && tuning.file.empty()));
}

TEST_CASE_METHOD(Fixture, "a profile places a call on the roofline, and finds its occupancy") {
  const auto profile_with = [&](int registers) {
    const Kernel kernel = doubling([=](Builder& b) {
      b.variant.resources = {{"scale", registers}};
      return 128;
    });
    return profile(kernel, device, call_with(view_at(0, f32, {1000})), 0);
  };
  const Profile light = profile_with(32), heavy = profile_with(168);
  CHECK(light.seconds == 1e-6 * 10);
  CHECK(light.roofline.value().memory_bound);
  CHECK(std::abs(light.roofline->attained - 8000 / 1e12 / 1e-5) < 1e-12);
  CHECK(light.launches.at(0).occupancy == 1);
  CHECK(describe(heavy) ==
        "device     first card\n"
        "time       10 us\n"
        "arithmetic 1000 flops, 0.0001 TFLOP/s of 1.536\n"
        "traffic    8000 bytes, 0.8 GB/s of 1000\n"
        "roofline   0% of the limit that memory sets\n"
        "launch     scale: 8 blocks of 128 threads\n"
        "           168 registers, 0 bytes spilled, 0 bytes of shared memory\n"
        "           occupancy 19%: 3 blocks an SM, limited by registers\n");
}

}  // namespace
}  // namespace kiln::test
