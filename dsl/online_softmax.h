#pragma once

#include <array>
#include <optional>

#include "core/value.h"

namespace kiln {

struct SoftmaxOptions {
  double log2_scale =
      1;                 ///< A weight is 2 to the power of its logit times this, which is positive.
  DType weights = bf16;  ///< What the caller rounds weights to.
  /// With 4, each lane of a tensor core's result keeps its own share of a row's sum.
  int parts = 1;
  /// Whether the level follows each tile's greatest logit, down as well as up. That logit's weight
  /// then rounds exactly, which takes up to a tenth off the error, but most tiles rescale the rows.
  bool tight = false;
};

/// The arithmetic of a softmax's weights, at one fused instruction and an exponential each:
///
///   level = scale.level_of(greatest logit)
///   weight = exp2(logit * scale.factor_at(level) - level)
///
/// A level is rounded, and the fused product is not. For a huge logit the two would differ by more
/// than a weight's exponent can hold. So there the factor is the next power of 2, which makes the
/// level exact. That changes no weight, as other logits are then too far below to count.
class KILN_API LogitScale {
 public:
  explicit LogitScale(const SoftmaxOptions& options);

  /// The greatest weight comes out near 2 to the power of `headroom`.
  Value level_of(const Operand& logit, double headroom = 0) const;
  Value factor_at(const Operand& level) const;
  /// True where the factor is not `log2_scale`.
  Value is_huge(const Operand& level) const;
  /// `factor_at`, from the greatest logit itself. Their product, rounded, is the level.
  Value factor_for(const Operand& logit) const;
  /// Between a level and a logit times `log2_scale`, which differ only where they are huge.
  Value to_level(const Operand& scaled) const;
  Value from_level(const Operand& level) const;

 private:
  double scale_, exact_scale_, huge_;
};

/// A softmax over rows whose f32 logits arrive tile by tile. Weights are relative to a level, which
/// follows a row's greatest logit loosely, so that what has been summed rarely needs rescaling.
/// Results with one element for each row are [rows, 1].
class KILN_API OnlineSoftmax {
 public:
  static constexpr double lowest_level = -3e38;

  OnlineSoftmax(int64_t rows, SoftmaxOptions options, Location where = Location::current());

  /// Starts new rows. If `sink` is defined, it is their first logit, already scaled.
  void restart(const Value& sink = {}, Location where = Location::current());
  /// Rises as far as these logits need, and gives the factor for what has been summed so far.
  Value make_room_for(const Operand& logits);
  /// The same for a product's result, in half the instructions unless a row rises.
  Value make_room_quickly(const Operand& logits);
  /// Likewise, but gives `acc` times that factor. This is faster, but no product may be adding to
  /// `acc`.
  Value make_room_quickly(const Operand& logits, const Operand& acc);
  /// Likewise to the level of another softmax, which has other logits of the same rows.
  Value rise_to(const Operand& higher);
  /// Counts logits that there is room for, and gives their weights in f32.
  Value weigh(const Operand& logits);
  /// Counts the `total` of another softmax that is at the same level.
  void add_total(const Operand& other);

  /// In base 2, as `LogitScale` has it.
  Value level() const { return level_; }
  Value total(Location where = Location::current()) const;
  Value log_sum_exp(Location where = Location::current()) const;
  /// What to multiply the weighted sum by. A row that saw nothing gives zeros.
  Value normaliser(Location where = Location::current()) const;

 private:
  Value level_for(const Value& top, const Value& level) const;

  SoftmaxOptions options_;
  LogitScale scale_;
  Var level_, totals_;
  /// `level_`, or where that is huge, a stand-in that the constant scale can be used with.
  Var plain_level_;
  Var highest_level_;  ///< So far. Only a tight softmax keeps it.

  /// What `make_room_quickly` leaves for `weigh`: logits that go with `plain_level_`.
  struct Fitted {
    Value logits;
    std::array<const void*, 3> made_for;  ///< As `state_with` gives it.
  };
  std::array<const void*, 3> state_with(const Operand& logits) const;
  std::optional<Fitted> fitted_;
};

/// `acc * factor`, at no cost in a warp whose factors are all 1.
KILN_API Value rescaled(const Operand& acc, const Operand& factor);

}  // namespace kiln
