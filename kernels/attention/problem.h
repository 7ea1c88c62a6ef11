#pragma once

#include "kernels/attention.h"

// What attention computes, apart from any schedule: who sees whom, and with which score.
namespace kiln::kernels::detail {

/// For batch invariance, schedules are chosen as if every batch had this size. A greater one would
/// leave SMs idle for a lone sequence, and a lesser one splits large batches more than they need.
inline constexpr int invariant_batch = 2;

/// Where a sequence lies in the tensors.
struct Sequence {
  Value index, batch, first_query, queries, first_key, keys;
};

/// Numbers of tiles, from `begin` up to `end`.
struct TileRange {
  Value begin, end;
};

/// The scores of one head of one sequence.
struct Scoring {
  ScorePlace place(const Value& query, const Value& key) const;
  /// The keys that each of `query` sees. The end is always defined.
  KeyRange visible(const Value& query) const;
  /// The tiles of `width` keys that any of `count` queries from `query` on may see.
  TileRange key_tiles(const Value& query, const Value& count, int64_t width) const;
  /// The tiles of `count` queries that may see any of `width` keys from `key` on.
  TileRange query_tiles(const Value& key, int64_t width, int64_t count) const;
  /// Whether any of those queries misses any of `width` keys from `key` on.
  Value misses_any(const Value& query, const Value& count, const Value& key, int64_t width) const;
  /// Logits from products; they still have to be multiplied by `log2_scale`.
  Value logits(const Value& products, const Value& query, const Value& key) const;
  /// With minus infinity for the keys that are not visible, if `needed`.
  Value masked(const Value& logits, const Value& query, const Value& key,
               const Value& needed = true) const;
  /// In base 2; undefined without sinks.
  Value sink() const;

  const AttentionOptions& options;
  Sequence sequence;
  Value head;
};

/// An output, and what it holds for a token that is in no sequence.
struct Filling {
  Tensor output;
  double value = 0;
};

/// In a launch, whose blocks along x share the work: fills the rows before the first of the packed
/// `starts`, and from the last on.
void fill_outside(const Tensor& starts, const Filling& filling);

/// A checked call. Its tensors are [batch, heads, length, size]; packed ones have one batch entry.
struct Problem {
  Problem(const Tensor& queries, const Tensor& keys, const Tensor& values, AttentionOptions given);

  bool is_packed() const { return options.query_starts.has_value(); }
  /// A tensor in the caller's order of axes, in ours.
  Tensor unpacked(const Tensor& x) const;
  Value sequence_count() const;
  /// The batch size that schedules are chosen for.
  Value planned_batch() const;
  /// About how many keys a tile of queries sees, at most.
  Value most_keys_seen() const;
  /// Whether some query may not see all keys of its sequence.
  bool hides_keys() const {
    return options.reach_left || options.reach_right || options.keys || options.blocks;
  }
  /// Whether only the tile-level loop can serve the forward pass.
  bool needs_tiles() const { return options.blocks || options.more_q; }
  /// Past the last sequence, nothing is inside the tensors.
  Sequence sequence(const Value& index) const;
  /// If packed, launches a check of the starts, which also fills the rows that no sequence has.
  void check_starts_and_fill(const std::vector<Filling>& by_query,
                             const std::vector<Filling>& by_key) const;
  /// The head of k and v that a head of q uses.
  Value key_head(const Value& head) const { return head / (q.dim(1) / maximum(k.dim(1), 1)); }
  /// The tile of `x`, which has a row for each query or key, that starts at `row` of this head and
  /// sequence. The sequence's end is an edge.
  Tensor queries_of(const Tensor& x, const Sequence& sequence, const Value& head, const Value& row,
                    const Shape& shape, const Value& column = 0) const;
  Tensor keys_of(const Tensor& x, const Sequence& sequence, const Value& head, const Value& row,
                 const Shape& shape, const Value& column = 0) const;

  /// Tiles of `size` rows never cross from one packed sequence into the next. These give how many
  /// numbers a batch entry's tiles need, and a number's sequence and first row, which may be past
  /// that sequence's end.
  Value tile_count(const Tensor& x, int64_t size) const;
  std::pair<Value, Value> locate(const std::optional<Tensor>& starts, const Value& batch,
                                 const Value& tile, int64_t size) const;
  /// Whether a tile of `rows` queries sees all of its tiles of `keys` keys but the last.
  bool masks_last_tile_only(int64_t rows, int64_t keys) const;
  /// Whether wgmma and TMA can serve the call.
  bool suits_warpgroups() const;
  /// Likewise for tcgen05 and TMA.
  bool suits_tensor_memory() const;
  /// For a call with so many products, and passes over q, k, v and the output. It is an estimate,
  /// which takes packed sequences as equal and leaves out only what `causal` hides.
  void declare_work(int products, int passes) const;

  AttentionOptions options;
  Tensor q, k, v, more_q, more_k;
  int64_t key_size = 0, value_size = 0, more_size = 0;  ///< Rounded up to what tiles have.
};

/// Checked, with the default scale filled in, and with `causal` and `window` as reaches.
AttentionOptions resolved(AttentionOptions options, const Value& heads, int64_t head_size);
/// What logits are multiplied by, to make them powers of 2.
double log2_scale(const AttentionOptions& options);
/// Whether TMA can read the rows of all of them.
bool has_aligned_rows(const std::vector<Tensor>& tensors);
/// The options that the library's kernels make from their parameters.
AttentionOptions with_biases(AttentionOptions options, const Tensor& q,
                             std::optional<double> softcap, const std::optional<Tensor>& alibi);

/// The tunable count of warpgroups that multiply, or 0. With 1, the tile-level loop runs.
inline int64_t tuned_groups() { return tunable("groups", {1, 2, 3, 4}, 0); }
/// Than by a schedule with roles, whose blocks take longer to start, and 128 or more queries of one
/// head.
bool is_faster_by_tiles(const Problem& problem);
void attend_by_tiles(const Problem& problem, const Attended& result);
void attend_by_warpgroups(const Problem& problem, const Attended& result);

}  // namespace kiln::kernels::detail
