// Times the checks on the library's kernels. It is a benchmark, which runs only by its name.
#include <fmt/format.h>

#include <ctime>

#include "tests/runtime/sim/subject.h"

namespace kiln::test {
namespace {

double seconds_for(const Trial& trial, bool checks) {
  Subject subject(trial, 2, checks);
  const std::clock_t start = std::clock();
  subject.run_with(subject.ptx());
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

TEST_CASE("checks beside the unchecked run", "[.benchmark]") {
  const Trial product{"matmul", {half({512, 512}), half({512, 512})}};
  const Data heads = half({1, 2, 512, 128});
  for (const Trial& trial :
       {product, on("sm_80", product), on("sm_100a", product),
        Trial{"attention", {heads, heads, heads}}, Trial{"softmax", {half({2048, 1024})}}}) {
    const double checked = seconds_for(trial, true), unchecked = seconds_for(trial, false);
    fmt::print("{} for {}: {:.2f} s, and {:.2f} s unchecked\n", trial.kernel, trial.target, checked,
               unchecked);
  }
}

}  // namespace
}  // namespace kiln::test
