#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <numeric>
#include <random>

#include "kernels/library.h"
#include "tests/kernels/attention_reference.h"

namespace kiln::test {
namespace {

struct Sizes {
  int64_t heads, key_heads, tokens, size, page_size;
  std::vector<int64_t> lengths;
};

/// A cache whose pages are shuffled, and whose unused slots all hold NaN.
struct Cached {
  Cached(DType type, Sizes sizes) : n(std::move(sizes)) {
    const int64_t batch = std::ssize(n.lengths);
    const int64_t width = std::ranges::max(n.lengths) / n.page_size + 1, pages = batch * width;
    q = normal(type, {batch, n.heads, n.tokens, n.size});
    k = normal(type, {pages, n.key_heads, n.page_size, n.size});
    v = normal(type, k.shape);
    table = {i32, {batch, width}, std::vector<double>(pages)};
    std::iota(table.values.begin(), table.values.end(), 0);
    std::ranges::shuffle(table.values, std::mt19937(pages));
    lengths = {i32, {batch}, {n.lengths.begin(), n.lengths.end()}};
  }

  void check(const std::string& target = "sm_90a", Rules rules = {}) {
    std::vector<HeadRows> heads;
    std::vector<bool> used(k.values.size() / n.size);
    for (int64_t i = 0; i < std::ssize(n.lengths) * n.heads; ++i) {
      const int64_t b = i / n.heads, key_head = i % n.heads / (n.heads / n.key_heads);
      HeadRows& rows = heads.emplace_back(HeadRows{i % n.heads});
      for (int64_t j = 0; j < n.tokens; ++j) rows.queries.push_back(i * n.tokens + j);
      for (int64_t j = 0; j < n.lengths[b]; ++j) {
        const auto page = static_cast<int64_t>(table.values[b * table.shape[1] + j / n.page_size]);
        rows.keys.push_back((page * n.key_heads + key_head) * n.page_size + j % n.page_size);
        if (!rules.window || j > n.lengths[b] - n.tokens - *rules.window)
          used[rows.keys.back()] = true;
      }
    }
    for (size_t i = 0; i < k.values.size(); ++i)
      if (!used[i / n.size]) k.values[i] = v.values[i] = nan;

    const bool latent = n.size == 576;
    Trial trial{
        .kernel = "attention_decode", .inputs = {q, k, v, table, lengths}, .target = target};
    if (latent) {
      trial.kernel = "mla_decode";
      trial.inputs = {q, {k.dtype, {k.shape[0], n.page_size, n.size}, k.values}, table, lengths};
    }
    trial = trial_with(trial, rules);
    rules.causal = rules.align_end = true;
    const Truth truth = attend(heads, q, k, latent ? k : v, latent ? 512 : n.size, rules);
    for_each_result(trial, [&](const std::vector<Data>& outputs) {
      check_rows(outputs[0], truth.out, q.dtype);
    });
  }

  Sizes n;
  Data q, k, v, table, lengths;
};

TEST_CASE("decoding reads ragged sequences from their pages") {
  const int64_t page_size = GENERATE(3, 16, 128);
  Cached(bf16, {8, 2, 1, 128, page_size, {0, 1, 700, 129}}).check();
  Cached(bf16, {8, 2, 1, 128, page_size, {64, 100}}).check();
}

TEST_CASE("decoding takes several tokens, and every rule") {
  Cached(f16, {4, 1, 19, 72, 24, {530, 5}})
      .check("sm_90a", {.scale = 0.2,
                        .softcap = 5,
                        .window = 300,
                        .alibi = Data{f32, {4}, {0.1, 0.01, 0, 1}},
                        .sinks = Data{f32, {4}, {5, 0, -3, 2}}});
}

TEST_CASE("on request, a sequence decodes to the same bits alone and beside a longer one") {
  const auto first_is_the_same = [](int64_t length, bool asked) {
    const Kernel kernel = library_kernel("attention_decode").with({{"batch_invariant", asked}});
    const Cached c(f16, {8, 1, 1, 64, 64, {length, 3000, 5, 9, 70, 1, 2, 3}});
    const std::vector<double> together =
        results({.inputs = {c.q, c.k, c.v, c.table, c.lengths}, .own = &kernel})[0].values;
    const auto start_of = [](Data x, const std::vector<int64_t>& shape) {
      x.shape = shape;
      x.values.resize(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
      return x;
    };
    const std::vector<double> alone =
        results({.inputs = {start_of(c.q, {1, 8, 1, 64}), c.k, c.v,
                            start_of(c.table, {1, length / 64 + 1}), start_of(c.lengths, {1})},
                 .own = &kernel})[0]
            .values;
    return std::equal(alone.begin(), alone.end(), together.begin());
  };
  CHECK_FALSE(first_is_the_same(1500, false));
  CHECK(first_is_the_same(1500, true));
  CHECK(first_is_the_same(300, true));
}

TEST_CASE("decoding runs on every target, and in f32") {
  Cached(bf16, {8, 2, 1, 128, 16, {530, 7}}).check("sm_80");
  Cached(bf16, {8, 1, 5, 256, 16, {70}}).check("sm_86");
  Cached(bf16, {8, 2, 1, 64, 64, {130}}).check("sm_120a");
  Cached(f32, {4, 2, 1, 32, 16, {530, 7}}).check();
}

TEST_CASE("decoding stops at a page that does not exist, or a length that does not fit") {
  for (const int64_t size : {128, 576}) {
    const Cached c(bf16, {8, 1, 1, size, 16, {size == 128 ? 530 : 40, 7}});
    const auto refused = [&](const Data& table, const Data& lengths, const std::string& cause) {
      const Data latent{bf16, {c.k.shape[0], 16, size}, c.k.values};
      check_refused(size == 128 ? Trial{"attention_decode", {c.q, c.k, c.v, table, lengths}}
                                : Trial{"mla_decode", {c.q, latent, table, lengths}},
                    cause);
    };
    const int64_t pages = c.k.shape[0], room = c.table.shape[1] * 16;
    refused(c.table.with(-1, {c.table.shape[1]}), c.lengths, "page_table[1][0] is -1");
    refused(c.table.with(static_cast<double>(pages), {2}), c.lengths,
            "page_table[0][2] is " + std::to_string(pages) + ", but the cache has");
    refused(c.table, c.lengths.with(-3, {0}), "lengths[0] is -3");
    refused(c.table, c.lengths.with(static_cast<double>(room + 1), {1}),
            "lengths[1] is " + std::to_string(room + 1));
  }
}

TEST_CASE("a page that no query sees need not exist") {
  Cached cached(bf16, {8, 2, 1, 128, 16, {530, 16}});
  cached.table = cached.table.with(-1, {0, 29, 35}).with(2e9, {36});
  cached.check(GENERATE("sm_90a", "sm_80"), {.window = 50});
}

TEST_CASE("decoding takes huge logits, and a scale of 0") {
  for (const int64_t size : {128, 576}) {
    const Cached fresh(bf16, {8, 1, 1, size, 16, {700, 0}});
    for (const double scale : {1e10, 0.0}) Cached(fresh).check("sm_90a", {.scale = scale});
    // All keys tie, so each share counts by its number of keys.
    Cached tied = fresh;
    std::ranges::fill(tied.q.values, 0x1p17), std::ranges::fill(tied.k.values, 0x1p17);
    tied.check();
  }
}

TEST_CASE("latent attention decodes") {
  Cached(bf16, {40, 1, 2, 576, 64, {0, 1, 130, 256}}).check();
  Cached(bf16, {16, 1, 1, 576, 64, {900, 65}}).check();
  Cached(f16, {8, 1, 1, 576, 16, {100}}).check("sm_90a", {.scale = 0.1});
  // Heads and tokens that do not merge into one axis.
  Cached spaced(bf16, {4, 1, 2, 576, 16, {40}});
  spaced.q.storage = Storage::odd;
  spaced.check();
}

TEST_CASE("latent attention runs without wgmma, and in f32") {
  Cached(bf16, {20, 1, 1, 576, 64, {70, 3}}).check("sm_89");
  Cached(f32, {4, 1, 1, 576, 16, {40}}).check("sm_120a");
}

TEST_CASE("decoding refuses what does not fit, by name") {
  const auto refused = [](const Sizes& sizes, const char* cause) {
    const Cached c(bf16, sizes);
    check_refused({"attention_decode", {c.q, c.k, c.v, c.table, c.lengths}}, cause);
  };
  refused({8, 3, 1, 64, 16, {5}}, "head count of the cache must divide that of q");
  refused({8, 2, 1, 264, 16, {5}}, "a head size must be from 1 to 256");
}

}  // namespace
}  // namespace kiln::test
