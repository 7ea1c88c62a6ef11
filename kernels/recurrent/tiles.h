#pragma once

#include "kernels/recurrent/chunk.h"

// What the launches of a `Recurrence` share.
namespace kiln::kernels {

/// One head's chunk.
struct Place {
  Sequences::Sequence sequence;
  Value chunk, head, key_head;

  Value slot() const { return sequence.first_slot + chunk; }
  Place with_head(const Value& step) const { return {sequence, chunk, head + step, key_head}; }
  /// So many, or none if the chunk lies past its sequence's end.
  Value count(const Value& heads) const { return where(chunk < sequence.chunks, heads, 0); }
};

/// How the tensors are cut into tiles.
struct Tiles {
  explicit Tiles(const Recurrence& recurrence)
      : r(recurrence),
        type(r.in.v.dtype()),
        keys(r.key_tile()),
        size(chunk_size()),
        sequences(r.in.v, r.starts, size) {}

  /// The backward pass has about seven tiles of keys' size in shared memory at once.
  int64_t chunk_size() const {
    int64_t tokens = size_of(type) == 2 ? 64 : 16;
    while (tokens > 16 && 7 * tokens * keys * size_of(type) > target().shared_bytes) tokens /= 2;
    return tokens;
  }

  /// A workspace of [slots, heads, ...].
  Tensor for_slots(Values shape, DType element) const {
    shape.insert(shape.begin(), {sequences.slots(), r.in.v.dim(2)});
    return workspace(shape, element);
  }
  /// The first head of a key head's group.
  Place place(const Value& slot, const Value& key_head) const {
    const auto [sequence, chunk] = sequences.in_slot(slot);
    return {sequence, chunk, key_head * r.heads_in_group(), key_head};
  }

  Tensor key(const Tensor& x, const Place& at) const {
    return at.sequence.of(x).select(1, at.key_head).tile({size, keys}, {at.chunk, 0});
  }
  Tensor value(const Tensor& x, const Place& at, int64_t rows, const Value& part) const {
    return at.sequence.of(x).select(1, at.head).tile({size, rows}, {at.chunk, part});
  }
  /// The gates' rows for `band` heads of a group.
  Tensor gate(const Tensor& x, const Place& first, const Value& index) const {
    return in_group(first.sequence.of(x).transpose(), first)
        .tile({band, size}, {index, first.chunk});
  }
  Tensor in_group(const Tensor& by_heads, const Place& first) const {
    return by_heads.slice(0, first.head, r.heads_in_group());
  }
  /// Of a workspace for slots, with a tile's row for each head.
  Tensor rows(const Tensor& x, int row, const Place& first, const Value& index,
              int64_t width) const {
    return in_group(x[first.slot()].select(1, row), first).tile({band, width}, {index, 0});
  }
  /// One head's row of such a workspace.
  Tensor term(const Tensor& x, int row, const Place& at, bool down) const {
    const Tensor own = x.tile({1, size}, {at.slot(), at.head, row, 0});
    return down ? own.transpose() : own;
  }
  Values queries_and_keys(const Place& at) const {
    return {load(key(r.in.q, at)), load(key(r.in.k, at))};
  }
  /// Adds them to the scales, as `vectors_of` takes both.
  Values with_gates(Values all, const Place& first, const Value& index) const {
    for (const Tensor& x : {r.in.g, r.in.beta, r.in.skip})
      all.push_back(x.defined() ? cast(load(gate(x, first, index)), r.arithmetic())
                                : zeros({band, size}, r.arithmetic()));
    return all;
  }

  static constexpr int64_t band = 8;
  const Recurrence& r;
  DType type;
  int64_t keys;
  int64_t size;  ///< The tokens of a chunk, and how much of the value size a tile holds.
  Sequences sequences;
};

/// As `advance` takes them.
enum class Form : uint8_t { plain, transposed };

/// Workspaces for each chunk's factors, or for their gradients.
class SavedFactors {
 public:
  explicit SavedFactors(const Tiles& t) {
    for (int i = 0; i < count_factors(t.r); ++i) {
      shapes_.push_back({is_square(i) ? t.size : 1, i == keeps ? 1 : t.size});
      tensors_.push_back(
          t.for_slots({shapes_[i][0], t.size}, is_square(i) ? t.type : t.r.arithmetic()));
    }
  }

  Values read(const Place& at, Form form = Form::plain) const {
    Values all;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Value factor = load(tile(i, at, form));
      all.push_back(form == Form::transposed && is_square(i) ? transpose(factor) : factor);
    }
    return all;
  }
  void write(size_t i, const Place& at, const Value& factor) const {
    store(tile(i, at), cast(factor, tensors_[i].dtype()));
  }
  Tensor tile(size_t i, const Place& at, Form form = Form::plain) const {
    // A single number is too small for TMA, so a scan takes `keeps` once for each row of its state.
    const bool repeats = i == keeps && form == Form::transposed;
    const Tensor own =
        tensors_[i].tile(repeats ? shapes_[reads] : shapes_[i], {at.slot(), at.head, 0, 0});
    return repeats || (form == Form::plain && shapes_[i][0] == 1) ? own.transpose() : own;
  }
  /// Those that are not square, for a band of heads.
  std::vector<Tensor> vectors(const Tiles& t, const Place& first, const Value& index,
                              bool repeats = false) const {
    std::vector<Tensor> all;
    for (size_t i = 0; i < tensors_.size(); ++i)
      if (!is_square(i))
        all.push_back(t.rows(tensors_[i], 0, first, index, repeats ? t.size : shapes_[i][1]));
    return all;
  }

 private:
  std::vector<Shape> shapes_;
  std::vector<Tensor> tensors_;
};

/// A loop, unless it would `run_once`. What it uses then need not stay in registers to its end.
inline void repeat(bool run_once, const Value& count,
                   const std::function<void(const Value&)>& body) {
  if (run_once) return body(0);
  for (Value i : range(count)) body(i);
}

/// A workspace of so many terms for each chunk and head, or of their gradients.
inline Tensor for_terms(const Tiles& t, int count) {
  return t.for_slots({count, t.size}, size_of(t.type) == 2 ? f32 : f64);
}
inline Values read_logs(const Tiles& t, const Tensor& terms, const Place& at) {
  return {load(t.term(terms, log_decay, at, true)), load(t.term(terms, log_decay, at, false))};
}
inline Values read_terms(const Tiles& t, const Tensor& terms, Factor square, const Place& at) {
  Values all;
  for (const Use& use : uses_in(t.r, square))
    all.push_back(load(t.term(terms, use.term, at, use.down)));
  return all;
}

/// Launches over all chunks at once. It also fills in the `terms`.
SavedFactors find_factors(const Tiles& t, const Tensor& terms);
/// Launches a block for each tile of a state, which carries it through its sequence. It stores
/// whichever are defined: the outputs, the last states, and the `states` before each chunk.
void scan(const Tiles& t, const SavedFactors& factors, const Tensor& out, const Tensor& final,
          const Tensor& states);
/// Likewise backward, for the gradients of the first states and of those after each chunk.
void scan_back(const Tiles& t, const SavedFactors& factors, const Tensor& grad,
               const Tensor& of_final, const Tensor& of_initial, const Tensor& of_states);

}  // namespace kiln::kernels
