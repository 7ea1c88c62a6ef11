// A block keeps a tile of keys and values with their gradients, and goes through the queries that
// see them. It computes scores transposed, so that weights and their gradients are left factors,
// in registers. Its part of the gradient of q is added to a workspace, in no fixed order; or a
// second kernel, whose blocks keep queries, computes that gradient alone.

#include <numbers>

#include "kiln/kernels/attention_problem.h"
#include "kiln/kernels/common.h"
#include "kiln/kernels/families.h"

namespace kiln::kernels {

using namespace detail;

namespace {

class Backward {
 public:
  Backward(const Problem& problem, const Tensor& grad, bool deterministic)
      : p_(problem), grad_(grad), type_(grad.dtype()) {
    const int64_t size = std::max(p_.key_size, p_.value_size);
    warpgroups_ = p_.suits_warpgroups() && has_aligned_rows(grad);
    // With wide heads, few keys fit in a block, and adding would swamp L2.
    adds_ = warpgroups_ && !deterministic && size <= 128 && p_.key_size % 64 == 0;
    if (warpgroups_) {
      rows_ = tunable("rows", {64, 128}, size <= 64 ? 128 : 64);
      keys_ = size <= 128 ? 128 : 64;
    } else {
      rows_ = size * size_of(type_) <= 256 ? 32 : 16;
      keys_ = size * size_of(type_) <= 256 ? 64 : size * size_of(type_) <= 512 ? 32 : 16;
    }
    tiles_ = p_.tile_count(p_.q, rows_);
    statistics_ = workspace({p_.q.dim(0), p_.q.dim(1), tiles_, 2 * rows_}, f32);
    if (adds_) sums_ = workspace({p_.q.dim(0), p_.q.dim(1), tiles_ * sum_lines(), 128}, f32);
  }

  void run(const Tensor& out, const Tensor& lse, const Tensor& dq, const Tensor& dk,
           const Tensor& dv) const {
    prepare(out, lse);
    for_keys(dk, dv);
    adds_ ? convert_sums(dq) : for_queries(out, lse, dq);
  }

 private:
  /// A tile's sums lie in the order that tensor cores hold them in, as lines of 128.
  int64_t sum_lines() const { return rows_ * p_.key_size / 128; }
  Tensor sums_of(const Value& batch, const Value& head, const Value& tile) const {
    return sums_.tile({sum_lines(), 128}, {batch, head, tile, 0});
  }
  Value as_lines(const Value& x) const {
    return reshape(permute(reshape(x, {rows_, -1, 8}), {1, 0, 2}), {-1, 128});
  }
  Value from_lines(const Value& x) const {
    return reshape(permute(reshape(x, {-1, rows_, 8}), {1, 0, 2}), {rows_, -1});
  }

  /// The queries of one block.
  struct Rows {
    Tensor of(const Tensor& x, int64_t width) const {
      return problem.queries_of(x, sequence, block(1)).window({count, width}, {first, 0});
    }
    const Problem& problem;
    Sequence sequence;
    Value first;
    int64_t count;
  };
  Rows own_rows(const Value& tile, int64_t count) const {
    const auto [index, first] = p_.locate(p_.options.query_starts, block(2), tile, count);
    return {p_, p_.sequence(index), first, count};
  }

  /// For each row, its log-sum-exp in base 2, and the weighted mean of its weights' gradients. The
  /// former is infinite where there is no row or it saw nothing, which makes all weights zero.
  std::pair<Value, Value> row_statistics(const Rows& rows, const Tensor& out,
                                         const Tensor& lse) const {
    const Value level = load(rows.of(lse.expand_dims(-1), 1), {.padding = -infinity});
    const Value terms =
        widen(load(rows.of(out, p_.value_size))) * widen(load(rows.of(grad_, p_.value_size)));
    return {where(level == -infinity, infinity, level * std::numbers::log2e),
            sum(terms, 1, keep_dims)};
  }

  void prepare(const Tensor& out, const Tensor& lse) const {
    launch({.grid = {tiles_, p_.q.dim(1), p_.q.dim(0)}, .warps = 8}, [&] {
      const auto [level, mean] = row_statistics(own_rows(block(), rows_), out, lse);
      const Tensor to = statistics_[block(2)][block(1)][block()].expand_dims(1);
      store(to.tile({rows_, 1}, {0, 0}), level);
      store(to.tile({rows_, 1}, {1, 0}), mean);
      if (adds_) store(sums_of(block(2), block(1), block()), 0);
    });
  }

  void convert_sums(const Tensor& dq) const {
    launch({.grid = {tiles_, p_.q.dim(1), p_.q.dim(0)}, .warps = 8}, [&] {
      const Value sums = load(sums_of(block(2), block(1), block()));
      store(own_rows(block(), rows_).of(dq, p_.key_size),
            from_lines(cast(sums * p_.options.scale, type_)));
    });
  }

  Value weights_of(const Scoring& scoring, const Value& products, const Value& query,
                   const Value& key, const Value& at_edge, const Value& level) const {
    const Value logits = scoring.masked(scoring.logits(products, query, key), query, key, at_edge);
    return exp2(logits * log2_scale(p_.options) - level, math_for(type_));
  }

  /// The gradient of the scaled scores, before `score` changed them.
  Value through_softmax(const Scoring& scoring, const Value& products, const Value& query,
                        const Value& key, const Value& weights, const Value& centred) const {
    const auto& slope = p_.options.score_slope;
    return slope ? cast(weights * centred *
                            slope(products * p_.options.scale, scoring.place(query, key)),
                        type_)
                 : cast(weights * centred, type_);
  }

  void for_keys(const Tensor& dk, const Tensor& dv) const {
    const int64_t d = p_.key_size, e = p_.value_size;
    const Value group = p_.q.dim(1) / maximum(p_.k.dim(1), 1);
    launch({.grid = {p_.tile_count(p_.k, keys_), p_.k.dim(1), p_.k.dim(0)}}, [&] {
      const Tensor k = shared({keys_, d}, type_, "k"), v = shared({keys_, e}, type_, "v");
      const Tensor ds = shared({keys_, rows_}, type_, "score gradients");
      const Barriers loaded(1, 2, "k and v");
      const int stages = static_cast<int>(tunable("stages", {2, 3}, type_ == f32 ? 1 : 2));
      const Pipeline qs =
          pipeline(stages, {shared({rows_, d}, type_, "q"), shared({rows_, e}, type_, "grad"),
                            shared({2 * rows_}, f32, "statistics")});
      const auto [index, first_key] = p_.locate(p_.options.key_starts, block(2), block(), keys_);
      const Sequence at = p_.sequence(index);
      const Value first_tile = p_.is_packed() ? at.first_query / rows_ + index : 0;
      const auto for_each_tile =
          [&](const std::function<void(const Scoring&, const Value&)>& body) {
            for (Value head : range(block(1) * group, (block(1) + 1) * group)) {
              const Scoring scoring{p_.options, at, head};
              const auto [begin, end] = scoring.query_tiles(first_key, keys_, rows_);
              for (Value i : range(begin, end)) body(scoring, i);
            }
          };

      role({.registers = warpgroups_ ? 24 : 0, .name = "producer"}, [&] {
        const Values origin{at.batch, block(1), at.first_key + first_key, 0};
        copy(p_.k.window({keys_, d}, origin), k, loaded[0]);
        copy(p_.v.window({keys_, e}, origin), v, loaded[0]);
        for_each_tile([&](const Scoring& scoring, const Value& i) {
          const Values place{at.batch, scoring.head, at.first_query + i * rows_, 0};
          const Stage stage = qs.produce();
          copy(p_.q.window({rows_, d}, place), stage[0]);
          copy(grad_.window({rows_, e}, place), stage[1]);
          copy(statistics_.tile({2 * rows_}, {at.batch, scoring.head, first_tile + i, 0}),
               stage[2]);
        });
      });

      role({.warps = warpgroups_ ? 8 : 4, .registers = warpgroups_ ? 240 : 0, .name = "consumer"},
           [&] {
             Var key_sums = zeros({keys_, d}, f32), value_sums = zeros({keys_, e}, f32);
             Var adding = nothing_pending();
             const Tensor staged =
                 adds_ ? shared({sum_lines(), 128}, f32, "gradient of q") : Tensor();
             // Where warps share a row, a factor has to go through shared memory.
             const bool whole_rows = keys_ == (warpgroups_ ? 128 : 64) && type_ != f32;
             const Tensor ps = whole_rows ? Tensor() : shared({keys_, rows_}, type_, "weights");
             loaded[0].wait(0);
             for_each_tile([&](const Scoring& scoring, const Value& i) {
               const Stage stage = qs.consume();
               const auto statistic = [&](int which) {
                 return expand_dims(load(stage[2].tile({rows_}, {which})), 0);
               };
               const Value pending_products = mma_async(k, stage[0].transpose(), 0);
               const Value pending_slopes = mma_async(v, stage[1].transpose(), 0);
               const Value query = i * rows_ + iota({keys_, rows_}, 1),
                           key = first_key + iota({keys_, rows_}, 0);
               const Value products = wait(pending_products), level = statistic(0);
               const Value weights =
                   weights_of(scoring, products, query, key,
                              scoring.misses_any(i * rows_, rows_, first_key, keys_), level);
               if (!whole_rows) store(ps, cast(weights, type_));

               const Value slopes = wait(pending_slopes), mean = statistic(1);
               const Value gradients =
                   through_softmax(scoring, products, query, key, weights, slopes - mean);
               if (!whole_rows) store(ds, gradients);
               value_sums = mma_async(whole_rows ? Factor(cast(weights, type_)) : Factor(ps),
                                      stage[1], value_sums);
               key_sums =
                   mma_async(whole_rows ? Factor(gradients) : Factor(ds), stage[0], key_sums);
               if (adds_) {
                 store(ds, gradients);
                 wait(adding);
                 store(staged, as_lines(mma(ds.transpose(), k)));
                 adding =
                     copy(staged, sums_of(at.batch, scoring.head, first_tile + i), {.add = true});
               }
               key_sums = wait(key_sums);
               value_sums = wait(value_sums);
               stage.release();
             });
             const auto finish = [&](const Tensor& x, const Value& sums, const Tensor& staging) {
               store(staging, cast(sums, type_));
               copy(staging, p_.keys_of(x, at, block(1)).window(sums.shape(), {first_key, 0}));
             };
             finish(dv, value_sums, v);
             finish(dk, key_sums * p_.options.scale, k);
           });
    });
  }

  void for_queries(const Tensor& out, const Tensor& lse, const Tensor& dq) const {
    const int64_t size = std::max(p_.key_size, p_.value_size);
    const int64_t m = warpgroups_ ? 128 : keys_, n = warpgroups_ ? (size <= 128 ? 64 : 32) : 16;
    launch(
        {.grid = {p_.tile_count(p_.q, m), p_.q.dim(1), p_.q.dim(0)}, .warps = warpgroups_ ? 8 : 4},
        [&] {
          const Rows rows = own_rows(block_count() - 1 - block(), m);
          const Scoring scoring{p_.options, rows.sequence, block(1)};
          const auto [level, mean] = row_statistics(rows, out, lse);
          const Value q = load(rows.of(p_.q, p_.key_size)),
                      grad = load(rows.of(grad_, p_.value_size));
          const auto fetch = [&](const Tensor& x, int64_t width, const Value& j) {
            return load(
                p_.keys_of(x, rows.sequence, p_.key_head(block(1))).tile({n, width}, {j, 0}));
          };
          Var sums = zeros({m, p_.key_size}, f32);
          const auto [first, end] = scoring.key_tiles(rows.first, m, n);
          for (Value j : range(first, where(rows.first < rows.sequence.queries, end, first))) {
            const Value query = rows.first + iota({m, n}, 0), key = j * n + iota({m, n}, 1);
            const Value k = fetch(p_.k, p_.key_size, j), products = mma(q, transpose(k));
            const Value slopes = mma(grad, transpose(fetch(p_.v, p_.value_size, j)));
            const Value weights = weights_of(scoring, products, query, key,
                                             scoring.misses_any(rows.first, m, j * n, n), level);
            sums = mma(through_softmax(scoring, products, query, key, weights, slopes - mean), k,
                       sums);
          }
          store(rows.of(dq, p_.key_size), cast(sums * p_.options.scale, type_));
        });
  }

  const Problem& p_;
  Tensor grad_, statistics_, sums_;
  DType type_;
  bool warpgroups_ = false, adds_ = false;
  int64_t rows_ = 0, keys_ = 0;
  Value tiles_;
};

using Optional = std::optional<Tensor>;

void library_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
                      bool causal, bool align_end, double scale, int64_t window, double softcap,
                      Optional alibi, Optional query_starts, Optional key_starts,
                      bool deterministic) {
  const AttentionOptions options{causal, align_end, scale, window,       {},
                                 {},     {},        {},    query_starts, key_starts};
  attention_backward(grad, q, k, v, out, lse, with_biases(options, q, softcap, alibi),
                     deterministic);
}

}  // namespace

void attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& out, const Tensor& lse, const AttentionOptions& options,
                        bool deterministic) {
  const Problem p(q, k, v, options);
  require(q.dtype() != e4m3, "there is no backward pass for fp8");
  require(grad.dtype() == q.dtype() && out.dtype() == q.dtype(), "grad and out must have q's type");
  Values shape = q.shape();
  shape.back() = v.dim(-1);
  require_shape(out, shape, "out must have the shape of attention's result");
  require_shape(grad, shape, "grad must have the shape of out");
  shape.pop_back();
  require(lse.dtype() == f32, "lse must be f32");
  require_shape(lse, shape, "lse must have one element for each row of out");
  const Tensor dq = output(q.shape(), q.dtype());
  const Tensor dk = output(k.shape(), q.dtype());
  const Tensor dv = output(v.shape(), q.dtype());
  p.declare_work(5, 2);
  Backward(p, p.unpacked(grad), deterministic)
      .run(p.unpacked(out), p.unpacked(lse), p.unpacked(dq), p.unpacked(dk), p.unpacked(dv));
}

void add_attention_backward_kernels(std::vector<Kernel>& library) {
  library.push_back(define("attention_backward", library_backward,
                           {"grad",
                            "q",
                            "k",
                            "v",
                            "out",
                            "lse",
                            {"causal", false},
                            {"align_end", false},
                            {"scale", 0.0},
                            {"window", 0},
                            {"softcap", 0.0},
                            "alibi",
                            "query_starts",
                            "key_starts",
                            {"deterministic", false}}));
}

}  // namespace kiln::kernels
