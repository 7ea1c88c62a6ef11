#pragma once

#include "kernels/common.h"

namespace kiln::kernels {

/// The sequences of tensors [batch, length, ...]: one for each batch, or those that `starts` packs
/// into a batch of one. They are cut into chunks, and each chunk has a slot in workspaces.
class Sequences {
 public:
  /// In a launch.
  struct Sequence {
    /// Its tokens, as [length, ...].
    Tensor of(const Tensor& x) const { return is_packed ? x[0].slice(0, start, length) : x[index]; }

    bool is_packed;
    Value index, start, length, chunks, first_slot;
  };
  struct Chunk {
    Sequence sequence;
    Value index;  ///< It may lie past the sequence's end. Even an empty sequence has a chunk 0.
  };

  /// With `starts`, this launches a check of them.
  Sequences(const Tensor& x, const std::optional<Tensor>& starts, int64_t chunk);

  Value count() const { return starts_ ? starts_->dim(0) - 1 : batch_; }
  Value slots() const { return starts_ ? length_ / chunk_ + count() : batch_ * slots_each(); }
  Sequence operator[](const Value& index) const;
  Chunk in_slot(const Value& slot) const;

 private:
  Value slots_each() const { return maximum(cdiv(length_, chunk_), 1); }
  Value start_of(const Value& index) const { return cast(load((*starts_)[index]), index_type()); }

  std::optional<Tensor> starts_;
  Value batch_, length_;
  int64_t chunk_;
  Tensor owners_;  ///< Each slot's sequence, if they are packed.
};

/// In a decoding step's launch, runs `body` on the state of one sequence: number `sequence` of
/// `states`, or the one that `indices` names. An index of -1 is padding, and runs `skip` instead.
void with_state(const Tensor& states, const std::optional<Tensor>& indices, const Value& sequence,
                const std::function<void(const Tensor&)>& body, const std::function<void()>& skip);
/// Checks those tensors, for `batch` sequences whose states have `shape`.
void check_states(const Tensor& states, const std::optional<Tensor>& indices, const Value& batch,
                  Values shape, std::string_view message);

}  // namespace kiln::kernels
