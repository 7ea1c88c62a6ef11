#pragma once

#include <fmt/ranges.h>

#include "dsl/trace/trace.h"

// What operations do to their operands first: checking, promoting and broadcasting.
namespace kiln::detail {

constexpr DType signed_of_size(int bytes) {
  return bytes == 1 ? i8 : bytes == 2 ? i16 : bytes == 4 ? i32 : i64;
}
constexpr DType unsigned_of_size(int bytes) {
  return bytes == 1 ? u8 : bytes == 2 ? u16 : bytes == 4 ? u32 : u64;
}
constexpr bool is_fp8(DType type) { return type == e4m3 || type == e5m2; }
/// The type that arithmetic on `type` is done in.
constexpr DType working_type(DType type) { return is_float(type) && type != f64 ? f32 : type; }

/// Of an integer or bool scalar that is known while tracing.
std::optional<int64_t> constant_of(const Value& value);
/// Whether the two are known to be equal.
bool is_same(const Value& a, const Value& b);

/// The type in which the operands meet.
DType common_type(const Values& operands);
Shape common_shape(const Values& operands, std::string_view what);
/// The operands' IR, in that type and broadcast together.
llvm::SmallVector<mlir::Value> unified(const Values& operands, DType type, std::string_view what);

/// An integer scalar or tile, as an i32 or i64.
Value as_indices(const Value& value, std::string_view what);
Value as_index(const Value& value, std::string_view what);
/// A scalar as a bool.
Value as_condition(const Value& value, std::string_view what);
/// `axis`, counted from the start.
int checked_axis(int axis, int rank, std::string_view what);
/// A literal or a narrower number as `type`; a conversion that could lose anything is refused.
Value converted_safely(const Value& value, DType type, std::string_view what);

/// Throws at the line of the operation being traced.
template <class... Arguments>
[[noreturn]] void reject(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  refuse_at(Location::current(), fmt::format(format, std::forward<Arguments>(arguments)...));
}
/// Refuses `what` unless the target has `feature`.
void require_feature(bool Target::* feature, std::string_view what);

/// The active trace, for code that has been given the author's line already.
inline Trace& tracing() { return Trace::at(Location::current()); }
}  // namespace kiln::detail
