// Whether the checks miss the loss of any synchronisation from the library's kernels.
#include <fmt/format.h>

#include <map>
#include <regex>

#include "tests/runtime/sim/mutants.h"
#include "tests/runtime/sim/subject.h"
#include "tests/runtime/sim/survivors.h"

namespace kiln::test {
namespace {

/// Calls in which every ring of stages wraps round, and blocks take several tiles. Some share their
/// PTX, and take other paths through it.
std::vector<Trial> long_trials() {
  const Data a = half({400, 720}), b = half({720, 264}), long_rows = normal(f32, {3, 100000});
  const Data q = half({1, 2, 260, 64}), k = half({1, 2, 650, 64}), image = half({3, 64, 14, 14});
  const Data pages = integers(i32, {2, 48}, 0, 3), lengths{i32, {2}, {3000, 37}};
  const Data rows = half({600, 1500}), bytes = normal(e4m3, {400, 1280});
  const std::vector<Data> attended = results({"attention", {k, q, q}, {{"lse", true}}});
  const std::vector<Data> sparse = results({"compress_sparse", {a}, {{"prune", true}}});
  const Data shorter = half({400, 640}), few = half({1, 2, 50, 64}), keys = half({1, 1, 650, 64});
  const std::vector<Data> odd = results({"compress_sparse", {shorter}, {{"prune", true}}});
  Data rising = keys;
  for (size_t i = 300 * 64; i < rising.values.size(); ++i) rising.values[i] *= 8;
  const Data token = half({2, 8, 1, 64}), cache = half({4, 2, 64, 64});
  const Data latent_token = half({2, 16, 1, 576}), latent_cache = half({4, 64, 576});
  const Data one_share = integers(i32, {2, 4}, 0, 3);
  const Trial product{"matmul", {a, b}}, attention{"attention", {q, k, k}};
  const Trial groups{"grouped_matmul",
                     {half({900, 400}), half({2, 400, 264}), {i32, {2}, {300, 800}}}};
  const Trial scaled{"matmul_mx",
                     {bytes, integers(u8, {400, 40}, 125, 129), normal(e4m3, {376, 1280}),
                      integers(u8, {376, 40}, 125, 129)}};
  // Calls this small would not get the schedules with roles by themselves.
  static const Kernel four_groups = library_kernel("attention").with({{"groups", 4}});
  const auto with = [](const Kernel& kernel, Trial trial) {
    trial.own = &kernel;
    return trial;
  };
  return {
      with(four_groups, attention),
      on("sm_80", attention),
      with(four_groups, {"attention", {half({1, 8, 260, 64}), few, few}}),
      on("sm_100a", {"attention", {half({1, 1, 130, 64}), keys, keys}}),
      on("sm_100a", {"attention", {half({1, 1, 130, 64}), rising, keys}}),
      {"attention_backward", {k, k, q, q, attended[0], attended[1]}},
      {"attention_decode", {token, cache, cache, pages, lengths}},
      {"attention_decode", {token, cache, cache, one_share, {i32, {2}, {200, 0}}}},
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
      on("sm_80", {"matmul", {half({400, 784}), half({784, 264})}}),
      on("sm_100a", {"matmul", {half({3, 400, 200}), half({200, 264})}}),
      on("sm_120a", product),
      on("sm_100a", scaled),
      {"matmul_mx",
       {normal(e4m3, {260, 400}), integers(u8, {260, 13}, 125, 129), normal(e4m3, {20, 400}),
        integers(u8, {20, 13}, 125, 129)}},
      {"mla_decode",
       {latent_token, latent_cache, integers(i32, {2, 16}, 0, 3), {i32, {2}, {1000, 37}}}},
      {"mla_decode", {latent_token, latent_cache, one_share, {i32, {2}, {256, 37}}}},
      {"moe",
       {half({150, 320}), half({3, 320, 264}), half({3, 320, 264}), half({3, 264, 320}),
        integers(i32, {150, 2}, 0, 2), half({150, 2})}},
      {"rms_norm_backward", {rows, rows, half({1500})}},
      {"scaled_matmul",
       {bytes, normal(e4m3, {1280, 264}).stored(Storage::transposed), normal(f32, {}),
        normal(f32, {})}},
      {"softmax", {half({3, 100000})}},
      {"sparse_matmul", {sparse[0], sparse[1], b}},
      {"sparse_matmul", {odd[0], odd[1], half({640, 264})}},
  };
}

std::vector<Trial> mutated_trials() {
  std::vector<Trial> trials = long_trials();
  // These repeat the loops of kernels above, and their trials are too short for a ring to wrap
  // round.
  const std::regex repeats(
      "append_.*|attention_paged|grouped_(scaled_matmul|matmul_backward)|"
      "mla_prefill|moe_backward|neighborhood_.*|quantize_nvfp4|sparse_mla.*");
  for (const Trial& trial : library_trials())
    if (!std::regex_match(trial.kernel, repeats) &&
        std::ranges::count(trials, trial.kernel, &Trial::kernel) == 0)
      trials.push_back(trial);
  return trials;
}

/// One variant's PTX, and the calls that take it.
struct Program {
  std::string name;
  std::vector<std::unique_ptr<Subject>> calls;

  std::optional<Error> error_with(const std::string& ptx) const {
    for (const auto& call : calls)
      if (std::optional<Error> error = call->error_with(ptx)) return error;
    return std::nullopt;
  }

  bool traps_with(const std::string& ptx) const {
    const std::optional<Error> error = error_with(ptx);
    if (error) REQUIRE_THAT(error->what(), ContainsSubstring("trap"));
    return error.has_value();
  }
};

std::map<std::string, Program> programs_by_ptx() {
  std::map<std::string, Program> programs;
  for (const Trial& trial : mutated_trials()) {
    // Decoding shares a sequence out only where there are idle SMs.
    auto call = std::make_unique<Subject>(trial, trial.kernel.ends_with("decode") ? 4 : 1);
    call->run_with(call->ptx());
    Program& program = programs[call->ptx()];
    program.name = trial.kernel + " for " + trial.target;
    program.calls.push_back(std::move(call));
  }
  return programs;
}

struct Tally {
  int reported = 0, by_rule = 0, listed = 0, not_run = 0;
};

TEST_CASE("dropping a barrier, wait or fence from the library's PTX is reported, or needless") {
  std::map<std::string_view, Tally> tallies;
  std::map<std::pair<std::string, std::string>, int> unexplained;
  for (const auto& [text, program] : programs_by_ptx()) {
    const Listing ptx(text);
    for (const Statement* mutant : ptx.synchronisation()) {
      INFO(program.name << " without PTX line " << mutant->line << ", " << mutant->mnemonic);
      Tally& tally = tallies[family_of(*mutant)];
      const auto is_needless_by_rule = [&] {
        const std::vector<Hazard> hazards = hazards_without(*mutant);
        return !hazards.empty() && std::ranges::none_of(hazards, [&](const Hazard& hazard) {
          return program.traps_with(ptx.watching(*mutant, hazard));
        });
      };
      if (const std::optional<Error> error = program.error_with(ptx.without(*mutant))) {
        INFO(error->what());
        CHECK(error->kind() == Error::Kind::finding);
        CHECK(!is_needless_by_rule());  // Or the rules would excuse holes too.
        ++tally.reported;
      } else if (!program.traps_with(ptx.trapping_at(*mutant))) {
        ++tally.not_run;
      } else if (is_needless_by_rule()) {
        ++tally.by_rule;
      } else {
        fmt::print("{} can do without PTX line {}, {}\n", program.name, mutant->line,
                   mutant->mnemonic);
        ++unexplained[{program.name, mutant->mnemonic}];
        ++tally.listed;
      }
    }
  }
  for (const Survivors& some : listed_survivors)
    for (const char* program : some.programs) unexplained[{program, some.mnemonic}] -= some.count;
  for (const auto& [key, count] : unexplained) {
    INFO(key.first << ", " << key.second << ": bring survivors.h up to date, or mend the checks");
    CHECK(count == 0);
  }
  for (const auto& [family, tally] : tallies) {
    fmt::print("{}: {} reported, {} needless by rule, {} listed; {} did not run\n", family,
               tally.reported, tally.by_rule, tally.listed, tally.not_run);
    CHECK(tally.reported > 0);
  }
}

}  // namespace
}  // namespace kiln::test
