#include "dsl/online_softmax.h"

#include <cmath>
#include <numbers>

#include "compiler/ir/math.h"
#include "dsl/core/control.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/trace/operands.h"

namespace kiln {

namespace {

constexpr double greatest_exponent = 8;
/// Tiles that lie further below the highest level add too little error for a tight one to follow.
constexpr double greatest_fall = 4;
/// So low that any logit seems to need a rise. Thus a row with a huge level always takes that
/// branch, which fits its logits to this level, and other rows pay nothing for the test.
constexpr double stand_in_level = -2 * greatest_exponent;

/// For a branch that changes only the rows with a true flag, so that other warps can skip it.
Value any_nearby(const Operand& flags) {
  detail::Trace& trace = detail::Trace::in_launch(flags.where, "a softmax");
  return trace.wrap(trace.emit<ir::AnyNearbyOp>(trace.get(flags)), boolean);
}

}  // namespace

// Below `huge_`, rounding moves a weight by at most a factor of 16, which f16 has room for. fp8
// has hardly any.
LogitScale::LogitScale(const SoftmaxOptions& options)
    : scale_(options.log2_scale),
      exact_scale_(std::exp2(std::ceil(std::log2(scale_)))),
      huge_(size_of(options.weights) == 1 ? 0x1p22 : 0x1p27) {}

Value LogitScale::level_of(const Operand& logit, double headroom) const {
  const Value rounded = headroom == 0 ? logit * scale_ : logit * scale_ - headroom;
  return where(abs(rounded) < huge_, rounded, logit * exact_scale_);
}

Value LogitScale::factor_at(const Operand& level) const {
  return where(abs(level) < huge_, cast(scale_, f32), exact_scale_);
}

Value LogitScale::is_huge(const Operand& level) const { return abs(level) >= huge_; }

Value LogitScale::factor_for(const Operand& logit) const {
  return where(abs(logit) < huge_ / scale_, cast(scale_, f32), exact_scale_);
}

Value LogitScale::to_level(const Operand& scaled) const {
  return where(abs(scaled) < huge_, scaled, scaled * (exact_scale_ / scale_));
}

Value LogitScale::from_level(const Operand& level) const {
  return where(abs(level) < huge_, level, level * (scale_ / exact_scale_));
}

OnlineSoftmax::OnlineSoftmax(int64_t rows, SoftmaxOptions options, Location where)
    : options_(options),
      scale_(options),
      level_(full({rows, 1}, {lowest_level, where}, f32), where),
      totals_(zeros({rows, options.parts}, f32, where), where),
      plain_level_(full({rows, 1}, {stand_in_level, where}, f32), where),
      highest_level_(level_, where) {
  require({options.log2_scale > 0, where}, "a softmax's scale must be positive");
  require({options.parts == 1 || options.parts == 4, where}, "a softmax has 1 or 4 parts");
}

void OnlineSoftmax::restart(const Value& sink, Location where) {
  const Value first = cast({sink.defined() ? sink : -infinity, where}, f32);
  level_ = broadcast_to(maximum(scale_.to_level(first), lowest_level), level_.shape());
  plain_level_ = kiln::where(scale_.is_huge(level_), stand_in_level, level_);
  if (options_.tight) highest_level_ = level_;
  totals_ = broadcast_to(kiln::where(first > -infinity, 1.0 / options_.parts, cast(0, f32)),
                         totals_.shape());
}

Value OnlineSoftmax::rise_to(const Operand& higher) {
  const Value factor = exp2(Operand(level_, higher.where) - higher, fast);
  level_ = higher;
  plain_level_ = where(scale_.is_huge(higher), stand_in_level, higher);
  if (options_.tight) highest_level_ = maximum(highest_level_, higher);
  totals_ *= factor;
  return factor;
}

/// The weights of fp8 sit high in its short range.
Value OnlineSoftmax::level_for(const Value& top, const Value& level) const {
  const double headroom = options_.weights == e4m3 ? 6 : 0;
  const Value wanted = scale_.level_of(top, headroom);
  const Value moves = options_.tight ? wanted - highest_level_ > -greatest_fall
                                     : wanted - level > greatest_exponent - headroom;
  return where(moves, wanted, level);
}

Value OnlineSoftmax::make_room_for(const Operand& logits) {
  const Value top = max(logits, 1, {.keep_dims = true, .nan = Nan::skip});
  return rise_to(level_for(top, level_));
}

Value OnlineSoftmax::make_room_quickly(const Operand& logits) {
  return make_room_quickly(logits, full(level_.shape(), {1, logits.where}, f32));
}

// All that a rise takes is behind one branch, so that nothing parts the exponentials that follow
// from their uses.
Value OnlineSoftmax::make_room_quickly(const Operand& logits, const Operand& acc) {
  if (options_.tight) return acc * make_room_for(logits);
  // Each of the four lanes that share a row of a product looks at its own elements. Hopper compares
  // three integers at once, and floats that are not negative order as their bits.
  const Value pairs = reshape(bitcast(logits, i32), {logits.dim(0), -1, 4, 2});
  const Value bits = reshape(permute(pairs, {0, 2, 1, 3}), {logits.dim(0), 4, -1});
  const Value bound = bitcast(maximum(max(bits, 2), 0), f32);
  const double scale = options_.log2_scale;
  const Value may_rise = !(bound * scale - plain_level_ <= greatest_exponent);
  Var scaled(acc, logits.where), fitted(logits, logits.where);
  for (auto _ : when(any_nearby(may_rise))) {
    scaled *= make_room_for(logits);
    // The first tile of every row rises, but hardly ever to a huge level.
    const Value is_huge = scale_.is_huge(level_);
    for (auto _ : when(any_nearby(is_huge))) {
      const Value exponent = logits * scale_.factor_at(level_) - level_;
      fitted = where(is_huge, (exponent + stand_in_level) * (1 / scale), logits);
    }
  }
  fitted_.emplace(Fitted{fitted, state_with(logits)});
  return scaled;
}

std::array<const void*, 3> OnlineSoftmax::state_with(const Operand& logits) const {
  detail::Trace& trace = detail::Trace::in_launch(logits.where, "a softmax");
  return {trace.get(logits).getAsOpaquePointer(), trace.get(Value(level_)).getAsOpaquePointer(),
          trace.builder.getInsertionBlock()};
}

Value OnlineSoftmax::weigh(const Operand& logits) {
  const Value weights = exp2(fitted_ && fitted_->made_for == state_with(logits)
                                 ? fitted_->logits * options_.log2_scale - plain_level_
                                 : logits * scale_.factor_at(level_) - level_,
                             fast);
  fitted_.reset();
  totals_ += options_.parts == 1
                 ? sum(weights, 1, keep_dims)
                 : sum(reshape(weights, {logits.dim(0), -1, options_.parts, 2}), {1, 3});
  return weights;
}

void OnlineSoftmax::add_total(const Operand& other) { totals_ += other / options_.parts; }

Value OnlineSoftmax::total(Location where) const { return sum({totals_, where}, 1, keep_dims); }

Value OnlineSoftmax::log_sum_exp(Location where) const {
  return (log2(total(where), fast) + scale_.from_level(level_)) * std::numbers::ln2;
}

Value OnlineSoftmax::normaliser(Location where) const {
  const Value all = total(where);
  return kiln::where(all == 0, 0, divide(1, all, fast));
}

Value rescaled(const Operand& acc, const Operand& factor) {
  const Value scaled = acc * factor;
  auto op = detail::tracing().get(scaled).getDefiningOp<mlir::arith::MulFOp>();
  if (op && acc.rank() > 0 && acc.dtype() == f32)
    op->setAttr(ir::mostly_one_attribute, mlir::UnitAttr::get(op.getContext()));
  return scaled;
}

}  // namespace kiln
