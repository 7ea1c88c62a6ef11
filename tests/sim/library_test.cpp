// The checks, on the library's kernels: what they cost, and whether they miss any synchronisation.
#include "kiln/kernels/library.h"

#include <fmt/format.h>

#include <ctime>
#include <map>
#include <regex>

#include "kiln/runtime/plan.h"
#include "kiln/tests/sim/support.h"
#include "kiln/tests/targets/trials.h"

namespace kiln::test {
namespace {

/// A library kernel's variant for a trial, with its arguments.
class Subject {
 public:
  explicit Subject(const Trial& trial, int sms, bool checks = true)
      : kernel_(library_kernel(trial.kernel)),
        device_(
            make_simulator({.target = trial.target, .sms = sms, .checks = checks, .threads = 1})),
        settings_(trial.settings) {
    for (const Data& input : trial.inputs)
      arguments_.emplace_back(
          arrays_.emplace_back(*device_, input.dtype, input.shape, input.values));
    variant_ = kernel_.variant(trial.target, {arguments_, settings_});
  }

  const std::string& ptx() const { return variant_->ptx; }

  void run_with(const std::string& ptx) {
    const auto changed = std::make_shared<detail::Variant>(*variant_);
    changed->ptx = ptx;
    const std::shared_ptr<const detail::Variant> variants[] = {changed};
    run_call(Kernel(kernel_.name(), {kernel_.parameters().begin(), kernel_.parameters().end()},
                    variants),
             *device_, {arguments_, settings_});
  }

  std::optional<Error> error_with(const std::string& ptx) {
    try {
      run_with(ptx);
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    }
  }

 private:
  Kernel kernel_;
  std::unique_ptr<Device> device_;
  std::vector<Array> arrays_;
  std::vector<Argument> arguments_;
  std::vector<Named> settings_;
  std::shared_ptr<const detail::Variant> variant_;
};

Trial on(const char* target, Trial trial) {
  trial.target = target;
  return trial;
}

double seconds_for(const Trial& trial, bool checks) {
  Subject subject(trial, 2, checks);
  const std::clock_t start = std::clock();
  subject.run_with(subject.ptx());
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

TEST_CASE("checks take at most five times the unchecked run") {
  const Trial product{"matmul", {half({512, 512}), half({512, 512})}};
  const Data heads = half({1, 2, 512, 128});
  for (const Trial& trial :
       {product, on("sm_80", product), on("sm_100a", product),
        Trial{"attention", {heads, heads, heads}}, Trial{"softmax", {half({2048, 1024})}}}) {
    const double checked = seconds_for(trial, true), unchecked = seconds_for(trial, false);
    fmt::print("{} for {}: {:.2f} s, and {:.2f} s unchecked\n", trial.kernel, trial.target, checked,
               unchecked);
    CHECK(checked <= 5 * unchecked);
  }
}

struct Mutant {
  std::string instruction;
  int64_t line = 0;
  size_t position = 0, length = 0;
  std::string guard, stand_in;

  std::string in(std::string ptx, const std::string& text) const {
    return ptx.replace(position, length, text);
  }
};

/// Each barrier, wait and fence of the PTX. A wait that is dropped passes at once.
std::vector<Mutant> mutants_of(const std::string& ptx) {
  static const std::regex synchronisation(
      R"((@!?%?\w+\s+)?\b((?:bar\.|barrier\.|fence\.|membar\.|griddepcontrol\.wait)"
      R"(|mbarrier\.(?:arrive|(try|test)_wait)|wgmma\.(?:fence|commit|wait)|tcgen05\.(?:wait|fence|commit))"
      R"(|cp\.async(?:\.bulk)?\.(?:commit|wait|mbarrier))[\w.:]*)\s*([^,;]*)[^;]*;)");
  std::vector<Mutant> mutants;
  for (std::sregex_iterator at(ptx.begin(), ptx.end(), synchronisation), end; at != end; ++at)
    mutants.push_back({at->str(2), 1 + std::count(ptx.begin(), ptx.begin() + at->position(), '\n'),
                       static_cast<size_t>(at->position()), static_cast<size_t>(at->length()),
                       at->str(1),
                       (*at)[3].matched ? fmt::format("mov.pred {}, 1;", at->str(4)) : ""});
  return mutants;
}

/// Calls in which every ring of stages wraps round, and blocks take several tiles.
std::vector<Trial> long_trials() {
  const Data a = half({400, 720}), b = half({720, 264}), long_rows = normal(f32, {3, 100000});
  const Data q = half({1, 2, 260, 64}), k = half({1, 2, 650, 64}), image = half({3, 64, 14, 14});
  const Data pages = integers(i32, {2, 48}, 0, 3), lengths{i32, {2}, {3000, 37}};
  const Data rows = half({600, 1500}), bytes = normal(e4m3, {400, 1280});
  const std::vector<Data> attended = results({"attention", {k, q, q}, {{"lse", true}}});
  const std::vector<Data> sparse = results({"compress_sparse", {a}, {{"prune", true}}});
  const Trial product{"matmul", {a, b}}, attention{"attention", {q, k, k}};
  const Trial groups{"grouped_matmul",
                     {half({900, 400}), half({2, 400, 264}), {i32, {2}, {300, 800}}}};
  const Trial scaled{
      "matmul_mx",
      {bytes, integers(u8, {400, 40}, 125, 129), bytes, integers(u8, {400, 40}, 125, 129)}};
  return {
      attention,
      on("sm_80", attention),
      on("sm_100a",
         {"attention", {half({1, 1, 130, 64}), half({1, 1, 650, 64}), half({1, 1, 650, 64})}}),
      {"attention_backward", {k, k, q, q, attended[0], attended[1]}},
      {"attention_decode",
       {half({2, 8, 1, 64}), half({4, 2, 64, 64}), half({4, 2, 64, 64}), pages, lengths}},
      {"attention_plain", {q, k, k}},
      {"conv", {image, half({24, 64, 3, 3})}},
      {"conv_transpose", {image, half({64, 24, 3, 3})}},
      {"cumsum", {long_rows}},
      groups,
      on("sm_100a", groups),
      {"int4_matmul",
       {half({9, 2048}), integers(i32, {800, 256}, INT32_MIN, INT32_MAX), half({16, 800})}},
      {"layer_norm_backward", {rows, rows, half({1500})}},
      product,
      on("sm_80", product),
      on("sm_100a", {"matmul", {half({3, 400, 200}), half({200, 264})}}),
      on("sm_120a", product),
      on("sm_100a", scaled),
      {"matmul_mx",
       {normal(e4m3, {260, 400}), integers(u8, {260, 13}, 125, 129), normal(e4m3, {20, 400}),
        integers(u8, {20, 13}, 125, 129)}},
      {"mla_decode",
       {half({2, 16, 1, 576}),
        half({4, 64, 576}),
        integers(i32, {2, 16}, 0, 3),
        {i32, {2}, {1000, 37}}}},
      {"moe",
       {half({150, 320}), half({3, 320, 264}), half({3, 320, 264}), half({3, 264, 320}),
        integers(i32, {150, 2}, 0, 2), half({150, 2})}},
      {"rms_norm_backward", {rows, rows, half({1500})}},
      {"scaled_matmul",
       {bytes, normal(e4m3, {1280, 264}).stored(Storage::transposed), normal(f32, {}),
        normal(f32, {})}},
      {"softmax", {half({3, 100000})}},
      {"sparse_matmul", {sparse[0], sparse[1], b}},
  };
}

std::vector<Trial> mutated_trials() {
  std::vector<Trial> trials = long_trials();
  for (const Trial& trial : library_trials())
    if (std::ranges::find(trials, trial.kernel, &Trial::kernel) == trials.end())
      trials.push_back(trial);
  return trials;
}

struct Family {
  std::string_view prefix;
  /// The share of those that run which may be needless. docs/simulator.md gives the reasons.
  double needless = 0;
  int dropped = 0, reported = 0, not_run = 0;
};

TEST_CASE("dropping a barrier, wait or fence from the library's PTX is reported") {
  Family families[] = {
      {"bar.warp.sync", 0.9},   {"bar", 0.25},        {"mbarrier.arrive.expect_tx"},
      {"mbarrier.arrive", 0.1}, {"mbarrier", 0.1},    {"fence.proxy", 0.2},
      {"fence", 0.8},           {"wgmma.fence", 0.5}, {"wgmma", 0.2},
      {"cp.async", 0.25},       {"tcgen05.commit"},   {"tcgen05", 0.7},
      {"griddepcontrol", 0.7}};
  for (const Trial& trial : mutated_trials()) {
    INFO(trial.kernel << " for " << trial.target);
    // Decoding shares a sequence out only where there are idle SMs.
    Subject subject(trial, trial.kernel.ends_with("decode") ? 4 : 1);
    const std::string& ptx = subject.ptx();
    subject.run_with(ptx);
    for (const Mutant& mutant : mutants_of(ptx)) {
      Family* family = std::ranges::find_if(families, [&](const Family& some) {
        return mutant.instruction.starts_with(some.prefix);
      });
      REQUIRE(family != std::end(families));
      if (const std::optional<Error> error = subject.error_with(mutant.in(ptx, mutant.stand_in))) {
        INFO("without PTX line " << mutant.line << ": " << error->what());
        CHECK(error->kind() == Error::Kind::finding);
        ++family->dropped;
        ++family->reported;
      } else if (subject.error_with(mutant.in(ptx, mutant.guard + "trap;"))) {
        ++family->dropped;
        fmt::print("{} for {} can do without PTX line {}, {}\n", trial.kernel, trial.target,
                   mutant.line, mutant.instruction);
      } else {
        ++family->not_run;
      }
    }
  }
  for (const Family& family : families) {
    INFO(family.prefix);
    fmt::print("{}: {} of {} reported, and {} did not run\n", family.prefix, family.reported,
               family.dropped, family.not_run);
    CHECK(family.reported > 0);
    CHECK(family.dropped - family.reported <= family.needless * family.dropped);
  }
}

}  // namespace
}  // namespace kiln::test
