#include "kernels/attention.h"

#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "kernels/library.h"
#include "tests/kernels/attention_reference.h"

namespace kiln::test {
namespace {

struct Sizes {
  int64_t batch, heads, key_heads, queries, keys, size;
  int64_t value_size = size;
};

/// Random inputs, and what to check on them.
struct Inputs {
  Inputs(DType type, const Sizes& n)
      : q(normal(type, {n.batch, n.heads, n.queries, n.size})),
        k(normal(type, {n.batch, n.key_heads, n.keys, n.size})),
        v(normal(type, {n.batch, n.key_heads, n.keys, n.value_size})) {
    for (int64_t i = 0; i < n.batch * n.heads; ++i) {
      HeadRows& rows = heads.emplace_back(HeadRows{i % n.heads});
      for (int64_t j = 0; j < n.queries; ++j) rows.queries.push_back(i * n.queries + j);
      for (int64_t j = 0; j < n.keys; ++j)
        rows.keys.push_back(i / (n.heads / n.key_heads) * n.keys + j);
    }
  }

  /// Packed, with 4 heads of q and 2 of k and v, and `spare` tokens after the last sequence.
  Inputs(DType type, int64_t size, const std::vector<double>& query_starts,
         const std::vector<double>& key_starts, int64_t spare = 0)
      : q(normal(type, {std::lround(query_starts.back()) + spare, 4, size})),
        k(normal(type, {std::lround(key_starts.back()) + spare, 2, size})),
        v(normal(type, k.shape)),
        starts{{"query_starts", {i32, {std::ssize(query_starts)}, query_starts}},
               {"key_starts", {i64, {std::ssize(key_starts)}, key_starts}}} {
    for (size_t s = 0; s + 1 < query_starts.size(); ++s) {
      for (int64_t head = 0; head < 4; ++head) {
        HeadRows& rows = heads.emplace_back(HeadRows{head});
        for (int64_t j = std::lround(query_starts[s]); j < std::lround(query_starts[s + 1]); ++j)
          rows.queries.push_back(j * 4 + head);
        for (int64_t j = std::lround(key_starts[s]); j < std::lround(key_starts[s + 1]); ++j)
          rows.keys.push_back(j * 2 + head / 2);
      }
    }
  }

  Trial trial(const std::string& kernel, std::vector<Data> inputs, const Rules& rules) const {
    // Sizes that suit a simulator are too small for the schedules with roles to be chosen. This has
    // as many warpgroups as a large call would.
    static const std::array with_groups{library_kernel("attention").with({{"groups", 2}}),
                                        library_kernel("attention").with({{"groups", 3}}),
                                        library_kernel("attention").with({{"groups", 4}})};
    const int64_t size = std::max(q.shape.back(), v.shape.back()), length = q.shape[2];
    const bool is_simple =
        !rules.window && !rules.softcap && !rules.alibi && !rules.reach_left && !rules.reach_right;
    const int groups = size > 64 || length <= 128                       ? 2
                       : !is_simple || rules.align_end || length > 2048 ? 3
                                                                        : 4;
    const bool forces = has_roles && kernel == "attention" && starts.empty() && q.dtype != e4m3;
    return trial_with({.kernel = kernel,
                       .inputs = std::move(inputs),
                       .target = target,
                       .named_inputs = starts,
                       .own = forces ? &with_groups[groups - 2] : nullptr},
                      rules);
  }

  void check_forward(const Rules& rules = {}) const {
    const Truth truth = attend(heads, q, k, v, v.shape.back(), rules);
    Trial call = trial("attention", {q, k, v}, rules);
    call.settings.push_back({"lse", true});
    for_each_result(call, [&](const std::vector<Data>& outputs) {
      check_rows(outputs[0], truth.out, q.dtype);
      check_rows(outputs[1], truth.lse, q.dtype == e4m3 ? f16 : f32, rules.softcap ? 100 : 2);
    });
  }

  void check_backward(Rules rules = {}, bool deterministic = false,
                      const Kernel* own = nullptr) const {
    std::vector<int64_t> shape = q.shape;
    shape.back() = v.shape.back();
    const Data grad = normal(q.dtype, shape);
    const Truth truth = attend(heads, q, k, v, v.shape.back(), rules, &grad);
    rules.sinks.reset();  // They reach the backward pass through lse.
    Trial call = trial("attention_backward", {grad, q, k, v, truth.out, truth.lse}, rules);
    call.own = own;
    call.settings.push_back({"deterministic", deterministic});
    for_each_result(call, [&](const std::vector<Data>& outputs) {
      check_rows(outputs[0], truth.dq, q.dtype, 5);
      check_rows(outputs[1], truth.dk, q.dtype, 5);
      check_rows(outputs[2], truth.dv, q.dtype, 3);
    });
  }

  /// With the forward kernel's own results, since a huge `lse` rounds in its own way.
  void check_round_trip(Rules rules = {}, bool deterministic = false) const {
    const Data grad = normal(q.dtype, q.shape);
    const Truth truth = attend(heads, q, k, v, v.shape.back(), rules, &grad);
    Trial forward = trial("attention", {q, k, v}, rules);
    forward.settings.push_back({"lse", true});
    rules.sinks.reset();
    for_each_result(forward, [&](const std::vector<Data>& attended) {
      check_rows(attended[0], truth.out, q.dtype, 3);
      check_rows(attended[1], truth.lse, f32);
      Trial call = trial("attention_backward", {grad, q, k, v, attended[0], attended[1]}, rules);
      call.settings.push_back({"deterministic", deterministic});
      for_each_result(call, [&](const std::vector<Data>& outputs) {
        check_rows(outputs[0], truth.dq, q.dtype, 5);
        check_rows(outputs[1], truth.dk, q.dtype, 5);
        check_rows(outputs[2], truth.dv, q.dtype, 3);
      });
    });
  }

  /// By a power of 2, which rounds nothing.
  Inputs with_q_and_k_times(double factor) && {
    for (Data* x : {&q, &k})
      for (double& value : x->values) value *= factor;
    return *this;
  }

  Data q, k, v;
  std::vector<std::pair<std::string, Data>> starts;
  std::vector<HeadRows> heads;
  std::string target = "sm_90a";
  bool has_roles = true;
};

Inputs untuned(Inputs inputs) {
  inputs.has_roles = false;
  return inputs;
}

Inputs on(const std::string& target, Inputs inputs) {
  inputs.target = target;
  return inputs;
}

Rules every_rule() {
  return {.causal = true,
          .align_end = true,
          .scale = 0.3,
          .softcap = 4,
          .window = 150,
          .alibi = Data{f32, {4}, {0.5, 0.1, 0.01, 0}},
          .sinks = Data{bf16, {4}, {3, -2, 0, -inf}}};
}

TEST_CASE("attention is right on ragged lengths, for each head size") {
  const int64_t size = GENERATE(64, 128, 256);
  Inputs(bf16, {2, 4, 2, 150, 301, size}).check_forward();
  Inputs(bf16, {1, 4, 2, 301, 301, size}).check_forward({.causal = true});
}

// Without `lse`, and on long inputs, it takes other schedules.
TEST_CASE("attention for inference is right and does not spill") {
  const auto [size, queries, causal] = GENERATE(table<int64_t, int64_t, bool>({{64, 300, false},
                                                                               {64, 2100, false},
                                                                               {64, 4200, true},
                                                                               {128, 150, false},
                                                                               {128, 150, true}}));
  const Inputs in(bf16, {1, 1, 1, queries, 150, size});
  const Truth truth = attend(in.heads, in.q, in.k, in.v, size, {.causal = causal});
  for_each_result(
      in.trial("attention", {in.q, in.k, in.v}, {.causal = causal}),
      [&](const std::vector<Data>& outputs) { check_rows(outputs[0], truth.out, bf16); });
}

TEST_CASE("attention takes other head sizes") {
  Inputs(f16, {1, 2, 1, 70, 200, 8}).check_forward({.scale = -0.5});
  Inputs(f16, {1, 2, 1, 70, 200, 184, 72}).check_forward({.causal = true});
  Inputs(bf16, {1, 1, 1, 150, 300, 72, 104}).check_forward();
}

TEST_CASE("attention takes lengths 0 and 1, and a row that sees nothing gives zeros") {
  for (const auto& [queries, keys] : {std::pair(1, 1), {0, 5}, {5, 0}, {1, 300}, {300, 20}})
    Inputs(bf16, {2, 2, 2, queries, keys, 64}).check_forward({.causal = true, .align_end = true});
}

TEST_CASE("attention follows scores that keep rising") {
  Inputs inputs = on(GENERATE("sm_90a", "sm_100a"), {bf16, {1, 2, 2, 70, 600, 128}});
  // Scores grow toward the middle, from whichever end keys are visited. Only some rows rise.
  for (size_t i = 0; i < inputs.k.values.size(); ++i)
    inputs.k.values[i] *= std::exp2(4 - std::abs(static_cast<int>(i / 128 % 600) - 300) / 60);
  inputs.check_forward();
}

TEST_CASE("attention follows scores that are all far below zero") {
  Inputs inputs(bf16, {1, 1, 1, 70, 600, 128});
  for (int64_t query = 0; query < 70; ++query) inputs.q.values[query * 128] = 64;
  // From -1400 at the last key, which is visited first, up to -200.
  for (int64_t key = 0; key < 600; ++key)
    inputs.k.values[key * 128] = -36 - std::floor(key / 40.0) * 15;
  inputs.check_forward();
}

TEST_CASE("huge logits give the row of v with the greatest, and its gradients") {
  const auto huge = [](DType type, const Sizes& sizes, double factor) {
    return Inputs(type, sizes).with_q_and_k_times(factor);
  };
  huge(bf16, {1, 2, 1, 150, 301, 64}, 0x1p17).check_round_trip();
  huge(bf16, {1, 1, 1, 140, 270, 128}, 0x1p50).check_round_trip({.causal = true}, true);
  huge(bf16, {1, 1, 1, 70, 150, 256}, 0x1p11).check_round_trip({.scale = -0.3});
  huge(f16, {1, 2, 1, 150, 301, 64}, 0x1p12).check_round_trip();
  huge(f32, {1, 4, 2, 37, 70, 24}, 0x1p17)
      .check_round_trip(
          {.alibi = every_rule().alibi, .sinks = Data{f32, {4}, {0, 3e10, -3e10, 1e20}}});
  Inputs(bf16, 64, {0, 70, 75}, {0, 150, 200}, 3).with_q_and_k_times(0x1p17).check_round_trip();
  for (const char* target : {"sm_80", "sm_100a"})
    on(target, huge(bf16, {1, 1, 1, 70, 150, 64}, 0x1p17)).check_round_trip();

  const Inputs in = huge(bf16, {1, 1, 1, 150, 301, 64}, 0x1p17);
  const Truth truth = attend(in.heads, in.q, in.k, in.v, 64, {});
  for_each_result(
      in.trial("attention_plain", {in.q, in.k, in.v}, {}),
      [&](const std::vector<Data>& found) { CHECK(found[0].values == truth.out.values); });
}

TEST_CASE("huge logits in fp8 give the row of v with the greatest") {
  // Products of small integers are exact, even in the few bits that fp8 sums keep.
  Inputs in(e4m3, {1, 1, 1, 70, 301, 64});
  in.q = integers(e4m3, in.q.shape, -4, 4), in.k = integers(e4m3, in.k.shape, -4, 4);
  for (const double scale : {3e4, 1e10}) in.check_forward({.scale = scale});
}

TEST_CASE("logits that are close keep their weights, however far from zero they all are") {
  for (const double offset : {0x1p14, -0x1p22}) {
    // These products are exact in f32.
    Inputs in(bf16, {1, 1, 1, 70, 301, 64});
    in.q = integers(bf16, in.q.shape, -1, 1), in.k = integers(bf16, in.k.shape, -2, 2);
    for (size_t i = 0; i < in.q.values.size(); i += 64) in.q.values[i] = offset;
    for (size_t i = 0; i < in.k.values.size(); i += 64) in.k.values[i] = 1;
    in.check_round_trip();
  }
}

TEST_CASE("a scale of 0 gives the mean of v") {
  const Data q = normal(f32, {1, 1, 1, 2}), k = normal(f32, {1, 1, 2, 2}),
             v{f32, k.shape, {1, 2, 5, 8}};
  CHECK(results({"attention", {q, k, v}, {{"scale", 0}}})[0].values == std::vector<double>{3, 5});
  const Inputs in(bf16, {1, 2, 1, 150, 170, 64});
  in.check_round_trip({.causal = true, .scale = 0});
  in.check_forward({.causal = true, .scale = 1e-60});
}

TEST_CASE("attention sums in tensor memory") {
  on("sm_100a", {bf16, {1, 4, 2, 300, 420, 64}}).check_forward(every_rule());
  on("sm_103a", {f16, {2, 2, 1, 150, 201, 256}}).check_forward({.causal = true});
  on("sm_100a", {bf16, {1, 1, 1, 5, 0, 64}}).check_forward();
}

TEST_CASE("attention applies windows, soft caps, ALiBi and sinks") {
  Inputs(bf16, {1, 4, 2, 300, 420, 64}).check_forward(every_rule());
  Inputs(bf16, {1, 1, 1, 500, 400, 64}).check_forward({.window = 70});
}

TEST_CASE("a query reaches unequally far to the left and the right") {
  const Inputs in(bf16, {1, 2, 1, 300, 340, 64});
  in.check_round_trip({.reach_left = 70, .reach_right = 3});
  untuned(in).check_forward({.align_end = true, .window = 90, .reach_left = 0});
  in.check_forward({.reach_right = 131});
}

TEST_CASE("few queries share a tile with their group, and split the keys") {
  untuned({bf16, {1, 6, 2, 1, 1500, 128}}).check_forward();
  untuned({bf16, {2, 2, 2, 3, 700, 72}}).check_forward({.causal = true, .align_end = true});
  untuned({f16, {1, 7, 1, 21, 1100, 64}}).check_forward({.causal = true, .align_end = true});
  untuned({bf16, {1, 4, 2, 5, 900, 256}}).check_forward(every_rule());
  untuned({bf16, {1, 4, 2, 150, 150, 128}}).check_forward({.causal = true});
  untuned(on("sm_80", {bf16, {1, 4, 1, 2, 600, 64}})).check_forward(every_rule());
  untuned({f32, {1, 4, 2, 2, 600, 24}}).check_forward();
  for (const auto& [queries, keys] : {std::pair(1, 1), {0, 500}, {5, 0}, {60, 20}})
    untuned({bf16, {2, 4, 2, queries, keys, 64}})
        .check_forward({.causal = true, .align_end = true});
  untuned(Inputs(bf16, {1, 2, 1, 2, 900, 64}).with_q_and_k_times(0x1p17)).check_forward();
}

TEST_CASE("a split may have empty shares") {
  const Inputs in(bf16, {1, 4, 2, 3, 300, 64});
  const Kernel kernel = library_kernel("attention").with({{"shares", 16}});
  Trial call = in.trial("attention", {in.q, in.k, in.v}, every_rule());
  call.own = &kernel;
  const Truth truth = attend(in.heads, in.q, in.k, in.v, 64, every_rule());
  for_each_result(call,
                  [&](const std::vector<Data>& found) { check_rows(found[0], truth.out, bf16); });
}

TEST_CASE("on request, a sequence's attention does not depend on the batch") {
  const auto last_is_the_same = [](const Sizes& sizes, bool asked) {
    const Kernel kernel = library_kernel("attention").with({{"batch_invariant", asked}});
    const Inputs in(f16, sizes);
    Trial call{.inputs = {in.q, in.k, in.v}, .own = &kernel};
    const std::vector<double> together = results(call)[0].values;
    for (Data& x : call.inputs) {
      x.values.erase(x.values.begin(), x.values.end() - std::ssize(x.values) / sizes.batch);
      x.shape[0] = 1;
    }
    const std::vector<double> alone = results(call)[0].values;
    return std::equal(alone.rbegin(), alone.rend(), together.rbegin());
  };
  for (const Sizes& sizes : {Sizes{8, 2, 1, 1, 1500, 64}, Sizes{8, 2, 1, 40, 2500, 32}}) {
    CHECK_FALSE(last_is_the_same(sizes, false));
    CHECK(last_is_the_same(sizes, true));
  }
}

TEST_CASE("attention takes heads of up to 512") {
  untuned({bf16, {1, 2, 1, 70, 300, 512}}).check_round_trip({.causal = true, .align_end = true});
  untuned(on("sm_86", {f16, {1, 1, 1, 20, 40, 512}})).check_round_trip();
  untuned({f32, {1, 1, 1, 20, 40, 64, 330}}).check_forward();
}

TEST_CASE("blocks share out the heads and queries that see few keys") {
  Inputs(bf16, {1, 7, 1, 260, 260, 128}).check_backward({.causal = true});
  Inputs(f16, {1, 1, 1, 1100, 77, 72}).check_backward();
}

TEST_CASE("each head of long grouped queries may have blocks of its own") {
  const Kernel by_heads = library_kernel("attention_backward").with({{"by_heads", 1}});
  Inputs(bf16, {2, 6, 2, 150, 200, 128})
      .check_backward({.causal = true, .align_end = true}, false, &by_heads);
  Inputs(f16, 128, {0, 140, 140, 200}, {0, 140, 150, 290})
      .check_backward({.causal = true}, false, &by_heads);
}

TEST_CASE("packed sequences keep to themselves") {
  const std::string target = GENERATE("sm_90a", "sm_80", "sm_100a");
  on(target, {bf16, 64, {0, 1, 1, 131, 400, 403}, {0, 7, 20, 150, 450, 450}})
      .check_forward({.causal = true, .align_end = true});
}

TEST_CASE("tokens outside all packed sequences get zeros") {
  for (const char* target : {"sm_90a", "sm_80", "sm_100a"})
    on(target, {bf16, 64, {0, 3, 8}, {0, 3, 8}, 4}).check_round_trip();
  Inputs(bf16, 64, {140, 143, 150}, {2, 2, 9}, 300).check_round_trip();
  Inputs(bf16, 64, {5}, {0}, 4).check_round_trip();
  Inputs(f32, 72, {1, 3, 8}, {1, 3, 8}, 4).check_round_trip();
}

TEST_CASE("packed sequences may be empty, the first too, and so may all queries or keys") {
  for (const char* target : {"sm_90a", "sm_100a"}) {
    on(target, {bf16, 64, {0, 0, 8}, {0, 0, 8}}).check_round_trip();
    on(target, {bf16, 64, {0, 0, 8}, {0, 5, 8}}).check_round_trip();
    on(target, {bf16, 64, {0, 0}, {0, 8}}).check_round_trip();
    on(target, {bf16, 64, {0, 8}, {0, 0}}).check_round_trip();
  }
}

TEST_CASE("attention stops at starts that fall or pass the end") {
  const Inputs in(bf16, 64, {0, 3, 8}, {0, 3, 8}, 4);
  const auto refused = [&](int which, const std::vector<double>& starts, const char* cause) {
    for (Trial call : {in.trial("attention", {in.q, in.k, in.v}, {}),
                       in.trial("attention_backward",
                                {in.q, in.q, in.k, in.v, in.q, normal(f32, {12, 4})}, {})}) {
      call.named_inputs[which].second.values = starts;
      check_refused(call, cause);
    }
  };
  refused(0, {0, 8, 3}, "query_starts[2] is 3, but must be from 8 to 12");
  refused(0, {-1, 3, 8}, "query_starts[0] is -1");
  refused(1, {0, 3, 13}, "key_starts[2] is 13, but must be from 3 to 12");
}

TEST_CASE("a NaN in one packed sequence reaches no other") {
  const std::vector<double> starts{0, 70, 75, 210};
  Inputs in = on(GENERATE("sm_90a", "sm_100a"), {bf16, 64, starts, starts});
  Data grad = normal(bf16, in.q.shape);
  Truth truth = attend(in.heads, in.q, in.k, in.v, 64, {}, &grad);
  const auto fill_second = [](Data& x, double value) {
    const int64_t token = std::ssize(x.values) / 210;
    std::fill(x.values.begin() + 70 * token, x.values.begin() + 75 * token, value);
  };
  const auto check_others = [&](Data found, Data expected) {
    fill_second(found, 0), fill_second(expected, 0);
    check_rows(found, expected, bf16, 5);
  };
  for (Data* x : {&in.q, &in.k, &in.v, &grad}) fill_second(*x, nan);
  for_each_result(in.trial("attention", {in.q, in.k, in.v}, {}),
                  [&](const std::vector<Data>& found) { check_others(found[0], truth.out); });
  for_each_result(
      in.trial("attention_backward", {grad, in.q, in.k, in.v, truth.out, truth.lse}, {}),
      [&](const std::vector<Data>& found) {
        check_others(found[0], truth.dq);
        check_others(found[1], truth.dk);
        check_others(found[2], truth.dv);
      });
}

TEST_CASE("attention takes fp8") {
  Inputs(e4m3, {1, 2, 1, 150, 301, 128}).check_forward({.causal = true, .align_end = true});
  for (const int64_t size : {64, 256})
    on("sm_89", {e4m3, {1, 2, 1, 70, 101, size}}).check_forward();
  Inputs(e4m3, 256, {0, 3, 40}, {0, 50, 90}, 2).check_forward();
}

TEST_CASE("fp8 warpgroups keep their turns while they pass over keys, and as scores rise") {
  Inputs inputs(e4m3, {2, 3, 1, 601, 470, 128});
  for (int64_t i = 0; i < 128; ++i) inputs.k.values[70 * 128 + i] = inputs.q.values[400 * 128 + i];
  inputs.check_forward({.causal = true});
  inputs.check_forward();
}

TEST_CASE("fp8 attention sums many keys in chunks") {
  // On the GPU, one long sum of these values would be a tenth too small.
  Inputs inputs(e4m3, {1, 1, 1, 3, 8300, 128});
  for (double& value : inputs.v.values) value = value > 0 ? 1 : 1.5;
  // The level rises between two chunks, in the first row.
  for (int64_t i = 0; i < 128; ++i) inputs.k.values[3000 * 128 + i] = inputs.q.values[i];
  const Truth truth = attend(inputs.heads, inputs.q, inputs.k, inputs.v, 128, {});
  for_each_result(
      inputs.trial("attention", {inputs.q, inputs.k, inputs.v}, {}),
      [&](const std::vector<Data>& outputs) { check_rows(outputs[0], truth.out, bf16, 12); });
}

TEST_CASE("fp8 attention keeps long sums without warpgroups too") {
  Inputs inputs(e4m3, {1, 1, 1, 3, 8300, 64});
  for (double& value : inputs.v.values) value = value > 0 ? 1 : 1.5;
  inputs.q.storage = Storage::odd;
  const Truth truth = attend(inputs.heads, inputs.q, inputs.k, inputs.v, 64, {});
  for_each_result(
      inputs.trial("attention", {inputs.q, inputs.k, inputs.v}, {}),
      [&](const std::vector<Data>& outputs) { check_rows(outputs[0], truth.out, bf16, 12); });
}

TEST_CASE("attention takes f32, and any strides") {
  Inputs(f32, {2, 4, 2, 37, 70, 24}).check_forward(every_rule());
  Inputs inputs(bf16, {2, 2, 1, 70, 90, 40});
  inputs.q.storage = Storage::odd;
  inputs.k.storage = Storage::transposed;
  inputs.v.storage = Storage::reversed;
  inputs.check_forward({.causal = true});
  inputs.check_backward({.causal = true});
}

TEST_CASE("attention runs without wgmma") {
  const auto [target, size] =
      GENERATE(std::pair("sm_86", 256), std::pair("sm_100a", 64), std::pair("sm_120a", 128));
  const Inputs inputs = on(target, {bf16, {1, 2, 1, 140, 150, size}});
  inputs.check_forward({.causal = true});
  inputs.check_backward({.causal = true});
}

TEST_CASE("an author's functions change scores and choose keys") {
  const Kernel kernel = jit([](const Tensor& q, const Tensor& k, const Tensor& v) {
    using kernels::ScorePlace;
    const auto score = [](const Value& s, const ScorePlace& at) {
      return where((at.query + at.key) % 3 == 0, -infinity, s * 2);
    };
    const auto own_chunk = [](const ScorePlace& at) {
      return kernels::KeyRange{at.query / 200 * 200, at.query / 200 * 200 + 200};
    };
    kernels::attention(q, k, v, {.score = score, .keys = own_chunk});
  });
  const auto score = [](double s, int64_t query, int64_t key) {
    return (query + key) % 3 == 0 || query / 200 != key / 200 ? -inf : s * 2;
  };
  Inputs in(bf16, {1, 1, 1, 300, 700, 64});
  const Truth truth = attend(in.heads, in.q, in.k, in.v, 64, {.score = score});
  // No query sees this value's tile, so it must not be read.
  in.v.values.back() = nan;
  for_each_result(
      {.inputs = {in.q, in.k, in.v}, .own = &kernel},
      [&](const std::vector<Data>& outputs) { check_rows(outputs[0], truth.out, bf16); });
}

TEST_CASE("the backward pass derives a score's slope, and the gradient of a bias that it loads") {
  const DType type = GENERATE(f32, bf16);
  const auto options = [](const Tensor& bias) {
    const auto score = [=](const Value& scores, const kernels::ScorePlace& at) {
      return scores * (1 + 0.25 * scores) + cast(gather(bias, {abs(at.query - at.key) / 8}), f32);
    };
    return kernels::AttentionOptions{.causal = true, .score = score, .learned = {bias}};
  };
  const Kernel backward =
      jit([&](Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor bias) {
        kernels::attention_backward(grad, q, k, v, out, lse, options(bias));
      });
  const Inputs in(type, {1, 2, 1, 37, 37, 64});
  const Data grad = normal(type, in.q.shape), bias = normal(type, {5});
  const auto truth_of = [&](const Data& q, const Data& table) {
    const auto score = [&](double s, int64_t query, int64_t key) {
      return s * (1 + 0.25 * s) + table.values[std::abs(query - key) / 8];
    };
    return attend(in.heads, q, in.k, in.v, 64, {.causal = true, .score = score});
  };
  // By central differences, of the sum of `grad` times the result.
  const auto slopes = [&](Data x, size_t count, const std::function<Truth(const Data&)>& function) {
    constexpr double step = 1e-5;
    Data found{type, {static_cast<int64_t>(count)}};
    for (size_t i = x.values.size() - count; i < x.values.size(); ++i) {
      const Data above = function(x.with(x.values[i] + step, {static_cast<int64_t>(i)})).out;
      const Data below = function(x.with(x.values[i] - step, {static_cast<int64_t>(i)})).out;
      double& slope = found.values.emplace_back();
      for (size_t j = 0; j < grad.values.size(); ++j)
        slope += grad.values[j] * (above.values[j] - below.values[j]) / (2 * step);
    }
    return found;
  };
  const Truth truth = truth_of(in.q, bias);
  const Data of_query = slopes(in.q, 64, [&](const Data& q) { return truth_of(q, bias); });
  const Data of_bias = slopes(bias, 5, [&](const Data& table) { return truth_of(in.q, table); });
  for_each_result(
      {.inputs = {grad, in.q, in.k, in.v, truth.out, truth.lse, bias}, .own = &backward},
      [&](const std::vector<Data>& outputs) {
        const std::vector<double>& dq = outputs[0].values;
        check_rows({type, {64}, {dq.end() - 64, dq.end()}}, of_query, type, 5);
        check_rows(outputs[3], of_bias, type, 5);
      });
}

TEST_CASE("the plain attention agrees") {
  const auto [target, causal] =
      GENERATE(std::pair("sm_90a", false), std::pair("sm_90a", true), std::pair("sm_80", true));
  const Inputs in = on(target, {bf16, {1, 2, 1, 150, 301, 128}});
  const Truth truth = attend(in.heads, in.q, in.k, in.v, 128, {.causal = causal});
  for_each_result(
      in.trial("attention_plain", {in.q, in.k, in.v}, {.causal = causal}),
      [&](const std::vector<Data>& outputs) { check_rows(outputs[0], truth.out, bf16); });
}

TEST_CASE("the plain attention takes f32 and fp8") {
  for (const DType type : {f32, e4m3}) {
    const Inputs in(type, {1, 1, 1, 150, 170, 64});
    const Truth truth = attend(in.heads, in.q, in.k, in.v, 64, {});
    for_each_result(in.trial("attention_plain", {in.q, in.k, in.v}, {}),
                    [&](const std::vector<Data>& found) { check_rows(found[0], truth.out, type); });
  }
}

TEST_CASE("attention's gradients are right") {
  const int64_t size = GENERATE(64, 128, 256);
  Inputs(bf16, {2, 2, 1, 200, 150, size}).check_backward({.causal = size != 64});
}

TEST_CASE("attention's gradients follow every rule") {
  Inputs(f16, {1, 4, 2, 200, 330, 64}).check_backward(every_rule(), true);
  Inputs(bf16, {1, 4, 2, 70, 90, 128}).check_backward(every_rule());
  Inputs(f32, {1, 4, 2, 50, 37, 24}).check_backward(every_rule());
  Inputs(bf16, 128, {0, 1, 1, 131, 270, 273}, {0, 7, 20, 150, 300, 300})
      .check_backward({.causal = true, .align_end = true});
  Inputs(bf16, {1, 2, 1, 0, 5, 64}).check_backward();
}

TEST_CASE("attention refuses what does not fit, by name") {
  const auto refused = [](const std::vector<int64_t>& k, const std::vector<int64_t>& v,
                          const char* cause) {
    check_refused({"attention", {normal(bf16, {1, 4, 8, 64}), normal(bf16, k), normal(bf16, v)}},
                  cause);
  };
  refused({1, 3, 8, 64}, {1, 3, 8, 64}, "head count of k and v must divide that of q");
  refused({1, 4, 8, 64}, {1, 4, 9, 64}, "lengths of k and v differ");
  refused({1, 4, 8, 32}, {1, 4, 8, 64}, "head sizes of q and k differ");
  refused({2, 4, 8, 64}, {2, 4, 8, 64}, "batch sizes");
  refused({1, 4, 8, 64}, {1, 4, 8, 520}, "from 1 to 512");
  refused({4, 8, 64}, {4, 8, 64}, "[batch, heads, length, size]");
  const Data x = normal(bf16, {1, 1, 8, 64});
  check_refused({"attention_plain", {x, x, normal(bf16, {1, 1, 8, 264})}}, "from 1 to 256");
  check_refused({"attention", {x, x, x}, {{"window", 0}}}, "window must be positive");
  check_refused({"attention", {x, x, x}, {{"reach_left", -1}}}, "a reach must not be negative");
  check_refused({"attention", {x, x, x}, {{"softcap", 0}}}, "softcap must be positive");
}

}  // namespace
}  // namespace kiln::test
