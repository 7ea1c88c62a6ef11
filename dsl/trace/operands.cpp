#include "dsl/trace/operands.h"

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"

namespace kiln::detail {

namespace {

int kind_of(DType type) { return is_float(type) ? 2 : is_integer(type) ? 1 : 0; }

DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_float(a) ? f32 : is_unsigned(a) ? a : b;
}

/// As in C++, a negative number converts to the unsigned types that are as wide as `int`.
bool takes_type(const Literal& number, DType type) {
  if (kind_of(number.kind) != kind_of(type)) return kind_of(number.kind) < kind_of(type);
  if (!is_integer(type) || size_of(type) == 8) return true;
  const int bits = 8 * size_of(type);
  if (is_signed(type) || (number.real < 0 && type == u32))
    return llvm::isIntN(bits, number.integer);
  return llvm::isUIntN(bits, number.integer);
}

}  // namespace

std::optional<int64_t> constant_of(const Value& value) {
  if (const std::optional<Literal> number = Trace::literal(value))
    return number->kind == f64 ? std::nullopt : std::optional(number->integer);
  if (is_float(value.dtype())) return std::nullopt;
  const std::optional<int64_t> bits = ir::constant_of(tracing().peek(value));
  if (!bits || !is_unsigned(value.dtype())) return bits;
  return static_cast<int64_t>(*bits & llvm::maxUIntN(uint64_t{8} * size_of(value.dtype())));
}

bool is_same(const Value& a, const Value& b) {
  const std::optional<int64_t> x = constant_of(a), y = constant_of(b);
  if (x || y) return x == y;
  const auto bare = [](const Value& value) {
    mlir::Value found = tracing().peek(value);
    while (auto assume = found.getDefiningOp<ir::AssumeOp>()) found = assume.getValue();
    return found;
  };
  return bare(a) == bare(b);
}

DType common_type(const Values& operands) {
  std::optional<DType> type;
  for (const Value& operand : operands)
    if (!Trace::literal(operand)) type = promoted(type.value_or(operand.dtype()), operand.dtype());
  for (const Value& operand : operands) {
    const std::optional<Literal> number = Trace::literal(operand);
    if (number && !(type && takes_type(*number, *type)))
      type = promoted(type.value_or(operand.dtype()), operand.dtype());
  }
  return type.value_or(f32);
}

Shape common_shape(const Values& operands, std::string_view what) {
  Shape result;
  for (const Value& operand : operands) {
    const Shape shape = operand.shape();
    if (shape.size() > result.size())
      result.insert(result.begin(), shape.size() - result.size(), 1);
    for (auto [common, own] : llvm::zip(llvm::reverse(result), llvm::reverse(shape))) {
      if (common != 1 && own != 1 && common != own)
        reject("{}: {} do not broadcast together", what,
               fmt::join(llvm::map_to_vector(operands, [](const Value& v) { return to_string(v); }),
                         " and "));
      common = std::max(common, own);
    }
  }
  return result;
}

llvm::SmallVector<mlir::Value> unified(const Values& operands, DType type, std::string_view what) {
  const Shape shape = common_shape(operands, what);
  return llvm::map_to_vector(operands, [&](const Value& operand) {
    return tracing().get(broadcast_to(cast(operand, type), shape));
  });
}

Value as_indices(const Value& value, std::string_view what) {
  const DType type = value.dtype();
  if (!is_integer(type)) reject("{} needs integers, not {}", what, to_string(value));
  if (Trace::literal(value)) return value;
  return cast(value, size_of(type) == 8 || type == u32 ? i64 : i32);
}

Value as_index(const Value& value, std::string_view what) {
  if (value.rank() > 0) reject("{} needs a scalar, not {}", what, to_string(value));
  return as_indices(value, what);
}

Value as_condition(const Value& value, std::string_view what) {
  if (value.rank() > 0)
    reject(
        "{} needs a scalar condition, not {}\n  `any` and `all` give one, and `where` selects by "
        "element",
        what, to_string(value));
  return cast(value, boolean);
}

int checked_axis(int axis, int rank, std::string_view what) {
  if (axis < -rank || axis >= rank) reject("{}: there is no axis {} among {}", what, axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Value converted_safely(const Value& value, DType type, std::string_view what) {
  const DType from = value.dtype();
  const bool safe = Trace::literal(value) ? kind_of(from) <= kind_of(type) || type == boolean
                    : is_integer(from)    ? is_integer(type)
                                          : from == type || (is_float(from) && is_float(type) &&
                                                             size_of(from) < size_of(type));
  // Either reading of the bits will do, as in the masks -1 and 0xFFFFFFFF.
  if (const std::optional<Literal> number = Trace::literal(value);
      number && number->kind == i64 && is_integer(type) &&
      !llvm::isIntN(8 * size_of(type), number->integer) &&
      !llvm::isUIntN(8 * size_of(type), number->integer))
    reject("{} takes {}, which cannot hold {}", what, name_of(type), number->integer);
  if (!safe)
    reject("{} takes {}, not {}\n  convert it with cast(value, {})", what, name_of(type),
           to_string(value), name_of(type));
  return cast(value, type);
}

void require_feature(bool Target::* feature, std::string_view what) {
  if (target().*feature) return;
  std::vector<std::string_view> names;
  for (const Target& other : targets())
    if (other.*feature) names.push_back(other.name);
  reject("{} has no {}; these do: {}", target().name, what, fmt::join(names, ", "));
}

}  // namespace kiln::detail
