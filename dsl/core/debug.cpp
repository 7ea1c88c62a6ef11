#include "dsl/core/debug.h"

#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/offsets.h"
#include "dsl/trace/tile_layouts.h"

namespace kiln {

using namespace detail;

std::string to_string(const Value& value) {
  if (!value.defined()) return "nothing";
  if (const std::optional<Literal> number = Trace::literal(value))
    return number->kind == f64       ? fmt::format("{}", number->real)
           : number->kind == boolean ? fmt::format("{}", number->integer != 0)
                                     : fmt::format("{}", number->integer);
  const mlir::Value traced = tracing().peek(value);
  if (llvm::isa<ir::TokenType>(traced.getType())) return "a pending copy";
  if (value.rank() > 0) {
    Trace& trace = tracing();
    const auto arranged = trace.layout_of(value);
    const std::string layout = arranged       ? to_string(arranged->layout)
                               : trace.launch ? trace.options.layouts->of(traced, trace.builder)
                                              : "";
    return fmt::format("{}[{}]{}{}", name_of(value.dtype()), fmt::join(value.shape(), ","),
                       layout.empty() ? "" : " o ", layout);
  }
  if (llvm::APFloat real(0.0); matchPattern(traced, mlir::m_ConstantFloat(&real)))
    return fmt::format("{} {}", name_of(value.dtype()), real.convertToDouble());
  const std::optional<int64_t> known = constant_of(value);
  return known ? fmt::format("{} {}", name_of(value.dtype()), *known)
               : std::string(name_of(value.dtype()));
}

std::string to_string(const Tensor& tensor) {
  return describe(tensor) + " o " + to_string(public_layout(tensor.state()));
}

void print(std::string_view format, const Values& values, Location where) {
  constexpr size_t most = 16;  // With a tile's indices, the 32 that the device's printf takes.
  Trace& trace = Trace::in_launch(where, "print");
  llvm::SmallVector<llvm::StringRef> pieces;
  llvm::StringRef(format).split(pieces, "{}");
  if (pieces.size() != values.size() + 1 || values.size() > most)
    reject("print: the format has {} places, for {} values of at most {}", pieces.size() - 1,
           values.size(), most);
  const Shape shape = common_shape(values, "print");
  std::string text;
  llvm::SmallVector<mlir::Value> printed;
  for (auto [index, piece] : llvm::enumerate(pieces)) {
    for (const char c : piece) text += c == '%' ? "%%" : std::string(1, c == '\0' ? '?' : c);
    if (index == values.size()) break;
    const DType type = values[index].dtype();
    text += type == f64 ? "%.17g" : is_float(type) ? "%.9g" : type == u64 ? "%llu" : "%lld";
    printed.push_back(
        trace.get(broadcast_to(cast(values[index], is_float(type) ? f64 : i64), shape)));
  }
  trace.emit<ir::PrintOp>(text, printed);
}

void check(const Operand& condition, std::string_view message, const Values& values) {
  Trace& trace = Trace::in_launch(condition.where, "check");
  const size_t places = llvm::StringRef(message).count("{}");
  if (!values.empty() && places != values.size())
    reject("check: the message has {} places, for {} values", places, values.size());
  Values all = values;
  all.push_back(condition);
  const Shape shape = common_shape(all, "check");
  llvm::SmallVector<mlir::Value> named;
  for (const Value& value : values) {
    if (is_float(value.dtype())) reject("check can name integers, not {}", to_string(value));
    named.push_back(trace.get(broadcast_to(cast(value, i64), shape)));
  }
  trace.emit<ir::CheckOp>(trace.get(broadcast_to(cast(condition, boolean), shape)), message, named);
}

}  // namespace kiln
