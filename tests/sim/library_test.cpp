// The checks, on the library's kernels: what they cost, and whether they miss any synchronisation.
#include "kiln/kernels/library.h"

#include <fmt/format.h>

#include <catch2/generators/catch_generators_range.hpp>
#include <ctime>
#include <map>
#include <regex>

#include "kiln/runtime/plan.h"
#include "kiln/tests/sim/support.h"

namespace kiln::test {
namespace {

struct Input {
  DType type;
  Shape shape;
};

struct Case {
  std::string kernel, target;
  std::vector<Input> inputs;
  /// How many of which instructions the PTX ISA shows to be needless.
  std::map<std::string, int> needless;
};

/// A library kernel's variant for a case, with its arguments.
class Subject {
 public:
  Subject(const Case& of, SimulatorOptions options = {})
      : kernel_(*std::ranges::find(library(), of.kernel, &Kernel::name)) {
    options.target = of.target;
    options.sms = 2;
    options.threads = 1;
    device_ = make_simulator(options);
    for (const auto& [type, shape] : of.inputs)
      arguments_.emplace_back(arrays_.emplace_back(counting(*device_, type, shape, 7)));
    variant_ = kernel_.variant(of.target, {arguments_});
  }

  const std::string& ptx() const { return variant_->ptx; }

  void run_with(const std::string& ptx) {
    const auto changed = std::make_shared<detail::Variant>(*variant_);
    changed->ptx = ptx;
    const std::shared_ptr<const detail::Variant> variants[] = {changed};
    run_call(Kernel(kernel_.name(), {kernel_.parameters().begin(), kernel_.parameters().end()},
                    variants),
             *device_, {arguments_});
  }

 private:
  Kernel kernel_;
  std::unique_ptr<Device> device_;
  std::vector<Array> arrays_;
  std::vector<Argument> arguments_;
  std::shared_ptr<const detail::Variant> variant_;
};

double seconds_for(const Case& of, bool checks) {
  Subject subject(of, {.checks = checks});
  const std::clock_t start = std::clock();
  subject.run_with(subject.ptx());
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

TEST_CASE("checks take at most five times the unchecked run") {
  const Case cases[] = {{"matmul", "sm_90a", {{bf16, {512, 512}}, {bf16, {512, 512}}}},
                        {"matmul", "sm_80", {{bf16, {512, 512}}, {bf16, {512, 512}}}},
                        {"softmax", "sm_90a", {{bf16, {2048, 1024}}}}};
  for (const Case& each : cases) {
    const double checked = seconds_for(each, true), unchecked = seconds_for(each, false);
    fmt::print("{} for {}: {:.2f} s, and {:.2f} s unchecked\n", each.kernel, each.target, checked,
               unchecked);
    CHECK(checked <= 5 * unchecked);
  }
}

struct Mutant {
  std::string ptx, instruction;
  int64_t line = 0;
};

/// The PTX without each barrier, wait and fence in turn. A wait that is dropped passes at once.
std::vector<Mutant> mutants_of(const std::string& ptx) {
  static const std::regex synchronisation(
      R"((?:@!?%?\w+\s+)?\b((?:bar\.|barrier\.|fence\.|membar\.|griddepcontrol\.wait)"
      R"(|mbarrier\.(?:arrive|(try|test)_wait)|wgmma\.(?:fence|commit|wait)|tcgen05\.(?:wait|fence|commit))"
      R"(|cp\.async(?:\.bulk)?\.(?:commit|wait|mbarrier))[\w.:]*)\s*([^,;]*)[^;]*;)");
  std::vector<Mutant> mutants;
  for (std::sregex_iterator at(ptx.begin(), ptx.end(), synchronisation), end; at != end; ++at) {
    const std::string stand_in = (*at)[2].matched ? fmt::format("mov.pred {}, 1;", at->str(3)) : "";
    mutants.push_back({std::string(ptx).replace(at->position(), at->length(), stand_in), at->str(1),
                       1 + std::count(ptx.begin(), ptx.begin() + at->position(), '\n')});
  }
  return mutants;
}

// What is needless, and why:
// - bar.warp.sync before an arrival, where wgmma.wait_group has just brought the warp together.
// - bar.sync inside the first cluster barrier, which publishes the mbarriers by itself.
// - Where a producer fills a stage's two buffers in turn, the first buffer's fence, bar.sync and
//   cp.async.mbarrier.arrive: the second's cover all that came before, and the phase needs both.
const std::vector<Case> mutated = {
    {"matmul",
     "sm_90a",
     {{bf16, {1040, 400}}, {bf16, {400, 520}}},
     {{"bar.warp.sync", 2}, {"bar.sync", 1}}},
    {"matmul",
     "sm_90a",
     {{bf16, {300, 401}}, {bf16, {401, 259}}},
     {{"bar.warp.sync", 2}, {"bar.sync", 1}, {"fence.proxy.async.shared::cta", 1}}},
    {"matmul",
     "sm_80",
     {{bf16, {520, 400}}, {bf16, {400, 264}}},
     {{"bar.sync", 1}, {"cp.async.mbarrier.arrive.shared.b64", 1}}},
    {"matmul_plain",
     "sm_90a",
     {{bf16, {1040, 400}}, {bf16, {400, 520}}},
     {{"bar.warp.sync", 2}, {"bar.sync", 1}}},
    {"softmax", "sm_90a", {{f32, {9, 5000}}}},
    {"softmax", "sm_90a", {{bf16, {3, 100000}}}},
    {"layer_norm", "sm_90a", {{f32, {9, 5000}}, {f32, {5000}}, {f32, {5000}}}},
    {"rms_norm", "sm_90a", {{f32, {9, 5000}}, {f32, {5000}}}},
    {"cumsum", "sm_90a", {{f32, {3, 100000}}}},
    {"sum", "sm_90a", {{f32, {3, 100000}}}},
    {"argmax", "sm_90a", {{f32, {3, 100000}}}},
    {"transpose", "sm_90a", {{f32, {300, 200}}}},
};

TEST_CASE("dropping any barrier, wait or fence from the library's PTX is reported") {
  const Case each = GENERATE(from_range(mutated));
  Subject subject(each);
  subject.run_with(subject.ptx());
  const std::vector<Mutant> mutants = mutants_of(subject.ptx());
  REQUIRE(!mutants.empty());
  std::map<std::string, int> needless = each.needless;
  int reported = 0;
  for (const Mutant& mutant : mutants) {
    INFO(each.kernel << " for " << each.target << " without PTX line " << mutant.line << ", "
                     << mutant.instruction);
    try {
      subject.run_with(mutant.ptx);
      CHECK(needless[mutant.instruction]-- > 0);
    } catch (const Error& error) {
      INFO(error.what());
      CHECK(error.kind() == Error::Kind::finding);
      ++reported;
    }
  }
  fmt::print("{} for {}: {} of {} mutants reported\n", each.kernel, each.target, reported,
             mutants.size());
}

}  // namespace
}  // namespace kiln::test
