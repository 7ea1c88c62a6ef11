// How blocks are shared among the host's threads.
#include <set>
#include <thread>

#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

/// Runs blocks, of which the card holds one, with four host threads. Gives how many took part.
size_t threads_used(int blocks, const std::function<void(const Tensor& flag)>& body) {
  std::set<std::thread::id> threads;
  const auto note_thread = [&](std::string_view) {
    threads.insert(std::this_thread::get_id());
    std::this_thread::yield();
  };
  const auto device =
      make_simulator({.sms = 1, .step_limit = 100'000, .threads = 4, .print = note_thread});
  const Kernel kernel = jit([&] {
    const Tensor y = output({blocks}, i32), flag = workspace({}, i32, {.zeroed = true});
    launch({.grid = blocks, .warps = 1}, [&] {
      const Tensor most_of_an_sm = shared({40000}, i32);
      store(most_of_an_sm[block()], block());
      print("{}", {block()});
      body(flag);
      store(y[block()], load(most_of_an_sm[block()]));
    });
  });
  const Array y = run(kernel, *device)[0];
  CHECK(y.integers() == table(blocks, [](int i) { return i; }));
  return threads.size();
}

TEST_CASE("independent blocks use more host threads than the card has room for") {
  // A short launch ends before other threads start, so it grows until they take part.
  size_t most = 0;
  for (int blocks = 256; blocks <= 32768 && most < 2; blocks *= 2)
    most = threads_used(blocks, [](const Tensor&) {});
  CHECK(most > 1);
}

TEST_CASE(
    "a block that waits for one that does not fit deadlocks, however many threads there are") {
  const auto wait_for_the_next = [](const Tensor& flag) {
    for (auto _ : when(block() == 1)) store(flag, 1, {.order = Order::release});
    for (auto _ : loop()) leave_if(load(flag, {.order = Order::acquire}) != 0);
  };
  CHECK_THAT(error_of(Error::Kind::finding, [&] { threads_used(16, wait_for_the_next); }),
             StartsWith("deadlock"));
}

}  // namespace
}  // namespace kiln::test
