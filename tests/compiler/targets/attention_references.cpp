// The attention kernels that `kiln bench` has no reference for, with the settings of their trials.

#include <map>
#include <numeric>

#include "tests/compiler/targets/references.h"
#include "tests/kernels/attention_reference.h"
#include "tests/kernels/product_reference.h"

namespace kiln::test {
namespace {

std::vector<int64_t> run_of(int64_t first, int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

/// Of a batch of one.
std::vector<HeadRows> dense_heads(const Data& q, const Data& k) {
  std::vector<HeadRows> heads;
  for (int64_t head = 0; head < q.shape[1]; ++head)
    heads.push_back(
        {head, run_of(head * q.shape[2], q.shape[2]), run_of(head * k.shape[2], k.shape[2])});
  return heads;
}

void check_backward(Tensors in, Tensors out, const Rules& rules) {
  const Data &q = in[1], &k = in[2];
  const Truth truth = attend(dense_heads(q, k), q, k, in[3], q.shape[3], rules, in.data());
  check_rows(out[0], truth.dq, q.dtype, 5);
  check_rows(out[1], truth.dk, q.dtype, 5);
  check_rows(out[2], truth.dv, q.dtype, 3);
}

/// Windows of 7 by 7 on a grid of 10 rows of 15.
Rules neighborhood() {
  return {.score = [](double score, int64_t query, int64_t key) {
    const auto sees = [](int64_t own, int64_t other, int64_t extent) {
      return std::abs(other - std::clamp<int64_t>(own, 3, extent - 4)) <= 3;
    };
    return sees(query % 15, key % 15, 15) && sees(query / 15, key / 15, 10) ? score : -inf;
  }};
}

void neighborhood_attention(Tensors in, Tensors out) {
  const Truth truth =
      attend(dense_heads(in[0], in[1]), in[0], in[1], in[2], in[2].shape[3], neighborhood());
  check_rows(out[0], truth.out, in[0].dtype);
}

/// The rows of a cache that hold one head of a sequence. A latent cache has no axis for heads.
std::vector<int64_t> cached_keys(const Data& cache, const Data& table, const Data& lengths,
                                 int64_t sequence, int64_t head, int64_t heads) {
  const int64_t own = cache.shape.size() == 4 ? cache.shape[1] : 1,
                page_size = cache.shape.rbegin()[1];
  std::vector<int64_t> keys;
  for (int64_t j = 0; j < whole(lengths.values[sequence]); ++j)
    keys.push_back((whole(at(table, sequence, j / page_size)) * own + head * own / heads) *
                       page_size +
                   j % page_size);
  return keys;
}

/// One token for each sequence. A latent cache holds the values too.
void decode(Tensors in, Tensors out) {
  const bool latent = in.size() == 4;
  const Data &q = in[0], &k = in[1];
  const int64_t count = q.shape[1];
  std::vector<HeadRows> heads;
  for (int64_t i = 0; i < q.shape[0] * count; ++i)
    heads.push_back(
        {i % count, {i}, cached_keys(k, in.rbegin()[1], in.back(), i / count, i % count, count)});
  check_rows(out[0], attend(heads, q, k, latent ? k : in[2], latent ? 512 : q.shape[3], {}).out,
             q.dtype);
}

void attention_paged(Tensors in, Tensors out) {
  const Data &q = in[0], &starts = in[5];
  const int64_t count = q.shape[1];
  std::vector<HeadRows> heads;
  for (int64_t i = 0; i < in[4].shape[0] * count; ++i) {
    const int64_t sequence = i / count, head = i % count;
    heads.push_back({head, {}, cached_keys(in[1], in[3], in[4], sequence, head, count)});
    for (int64_t token = whole(starts.values[sequence]); token < whole(starts.values[sequence + 1]);
         ++token)
      heads.back().queries.push_back(token * count + head);
  }
  check_rows(out[0],
             attend(heads, q, in[1], in[2], q.shape[2], {.causal = true, .align_end = true}).out,
             q.dtype);
}

void sparse_mla(Tensors in, Tensors out) {
  const Data &q = in[0], &indices = in[2];
  std::vector<HeadRows> heads;
  for (int64_t i = 0; i < q.shape[0] * q.shape[1]; ++i) {
    heads.push_back({i % q.shape[1], {i}});
    for (int64_t j = 0; j < indices.shape[1]; ++j)
      if (const int64_t key = whole(at(indices, i / q.shape[1], j)); key >= 0)
        heads.back().keys.push_back(key);
  }
  check_rows(out[0], attend(heads, q, in[1], in[1], 512, {}).out, q.dtype);
}

/// Each row of `a`, followed by a row of `b`, whose rows repeat if they are fewer.
Data side_by_side(const Data& a, const Data& b) {
  const int64_t left = a.shape.back(), right = b.shape.back();
  Data both{a.dtype, a.shape};
  both.shape.back() += right;
  for (int64_t row = 0; row < std::ssize(a.values) / left; ++row)
    for (int64_t j = 0; j < left + right; ++j)
      both.values.push_back(j < left ? at(a, row, j)
                                     : at(b, row % (std::ssize(b.values) / right), j - left));
  return both;
}

void mla_prefill(Tensors in, Tensors out) {
  const Data q = side_by_side(in[0], in[1]), k = side_by_side(in[2], in[3]);
  check_rows(
      out[0],
      attend(dense_heads(q, k), q, k, in[4], in[4].shape[3], {.causal = true, .align_end = true})
          .out,
      q.dtype);
}

void sparse_mla_indexer(Tensors in, Tensors out) {
  const Data &q = in[0], &k = in[1];
  const int64_t heads = q.shape[1], keys = k.shape[0], chosen = out[0].shape[1];
  const std::vector<double> products =
      sums_of(q.shape[0] * heads, keys, k.shape[1],
              [&](int64_t i, int64_t j, int64_t d) { return at(q, i, d) * at(k, j, d); });
  for (int64_t token = 0; token < q.shape[0]; ++token) {
    std::vector<double> scores(keys);
    for (int64_t i = token * heads * keys; i < (token + 1) * heads * keys; ++i)
      scores[i % keys] += in[2].values[i / keys] * std::max(products[i], 0.0);
    std::vector<int64_t> best = run_of(0, keys);
    std::ranges::sort(best, std::greater(), [&](int64_t key) { return scores[key]; });
    CHECK(std::is_permutation(best.begin(), best.begin() + chosen,
                              out[0].values.begin() + token * chosen));
  }
}

/// With no angles, the queries come back as they were. The Python tests read the cache.
void append_to_cache(Tensors in, Tensors out) { CHECK((out[0].values == in[0].values)); }

}  // namespace

References attention_references() {
  return {{"append_to_cache", append_to_cache},
          {"attention_backward", [](Tensors in, Tensors out) { check_backward(in, out, {}); }},
          {"attention_decode", decode},
          {"attention_paged", attention_paged},
          {"mla_decode", decode},
          {"mla_prefill", mla_prefill},
          {"neighborhood_attention", neighborhood_attention},
          {"neighborhood_attention_backward",
           [](Tensors in, Tensors out) { check_backward(in, out, neighborhood()); }},
          {"sparse_mla", sparse_mla},
          {"sparse_mla_indexer", sparse_mla_indexer}};
}

}  // namespace kiln::test
