#include <barrier>
#include <latch>
#include <thread>

#include "runtime/internal/disk_cache.h"
#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

void on_threads(int count, const std::function<void(int)>& body) {
  std::barrier start(count);
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      body(i);
    });
  }
}

TEST_CASE("threads that share a kernel compile each variant once") {
  std::atomic<int> compilations = 0, started = 0;
  const Kernel kernel = like_input(
      [&](Builder& b) {
        b.choose(b.op(Op::less, b.op(Op::extent, 0, 0), b.constant(100)));
        while (started < 8) std::this_thread::yield();  // So that others want this variant too.
      },
      &compilations);
  std::array<IdleDevice, 2> devices;
  on_threads(8, [&](int thread) {
    ++started;
    for (int round = 0; round < 600; ++round) {
      const DType type = std::array{f16, f32, i32}[(round + thread) % 3];
      const int64_t n = (round / 3 + thread) % 2 == 0 ? 64 : 128;
      kernel(devices[thread % 2], view_at(0x1000, type, {n}), view_at(0x9000, type, {n}));
    }
  });
  CHECK(compilations == 6);
  CHECK(devices[0].launches + devices[1].launches == 4800);
}

TEST_CASE("a long plan's remembered values belong to the call's own sizes and addresses") {
  const Kernel kernel = like_input([](Builder& b) {
    ExprId sum = b.constant(0);
    for (int i = 0; i < 50; ++i) sum = b.op(Op::add, sum, b.op(Op::extent, 0, 0));
    b.plan.flops = sum;
    b.plan.bytes = b.op(Op::add, sum, b.op(Op::address, 0));
  });
  const IdleDevice device;
  std::atomic<int> wrong = 0;
  on_threads(4, [&](int thread) {
    for (int64_t round = 0; round < 2000; ++round) {
      const int64_t n = 4 * (1 + (round / 3 + thread) % 40), address = 16 * (1 + round);
      const Work work = kernel.work(device, call_with(view_at(address, f32, {n})));
      if (work.flops != 50 * n || work.bytes != 50 * n + address) ++wrong;
    }
  });
  CHECK(wrong == 0);
}

TEST_CASE("different variants compile at the same time") {
  std::latch inside(2);
  std::atomic<int> met = 0;
  const Kernel kernel = like_input([&](Builder&) {
    inside.arrive_and_wait();
    ++met;
  });
  on_threads(2, [&](int thread) {
    kernel.outputs("sm_80", call_with(view_at(0, thread == 0 ? f16 : f32, {8})));
  });
  CHECK(met == 2);
}

TEST_CASE("each thread that waits for a failing compilation gets the error") {
  const Kernel kernel = like_input([](Builder&) { throw Error("no"); });
  std::atomic<int> errors = 0;
  on_threads(4, [&](int) {
    errors += error_of([&] { kernel.outputs("sm_80", call_with(view_at(0, f32, {8}))); }) == "no";
  });
  CHECK(errors == 4);
}

TEST_CASE("threads that share a disk cache make each entry once") {
  const TemporaryDirectory root;
  detail::DiskCache cache({root.path});
  std::atomic<int> made = 0, right = 0, started = 0;
  on_threads(8, [&](int thread) {
    const std::string key = std::to_string(thread % 2);
    ++started;
    right += key == cache.get_or_make(key, "", [&] {
      ++made;
      while (started < 8) std::this_thread::yield();
      return std::string(key);
    });
  });
  CHECK(made == 2);
  CHECK(right == 8);
}

}  // namespace
}  // namespace kiln::test
