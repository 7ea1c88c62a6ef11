#include "compiler/ir/dialect.h"

#include "llvm/ADT/TypeSwitch.h"
#include "mlir/IR/DialectImplementation.h"

// clang-format off
#include "kiln-dialect.cpp.inc"
#include "kiln-enums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "kiln-attributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "kiln-types.cpp.inc"
#define GET_OP_CLASSES
#include "kiln-ops.cpp.inc"
// clang-format on

namespace kiln::ir {

void KilnDialect::initialize() {
  addAttributes<ThreadsAttr, StorageAttr>();
  addTypes<MemoryType, WindowType, BarriersType, TokenType, TmemType>();
  addOperations<
#define GET_OP_LIST
#include "kiln-ops.cpp.inc"
      >();
}

namespace {

/// As CuTe prints a layout of basis strides, in quotes: "(4,8,2):(2@1,1@0,0)".
void print_digits(AsmPrinter& printer, ArrayRef<Digit> digits) {
  raw_ostream& out = printer.getStream();
  out << "\"(";
  llvm::interleave(digits, [&](const Digit& d) { out << d.extent; }, [&] { out << ','; });
  out << "):(";
  llvm::interleave(
      digits,
      [&](const Digit& d) {
        out << d.step;
        if (d.axis != Digit::nowhere) out << '@' << d.axis;
      },
      [&] { out << ','; });
  out << ")\"";
}

ParseResult parse_digits(AsmParser& parser, Digits& digits) {
  std::string text;
  if (parser.parseString(&text)) return failure();
  auto [shape, stride] = StringRef(text).split(':');
  SmallVector<StringRef> extents, steps;
  shape.trim("()").split(extents, ',', -1, false);
  stride.trim("()").split(steps, ',', -1, false);
  bool bad = extents.size() != steps.size();
  for (auto [extent, basis] : llvm::zip(extents, steps)) {
    Digit& digit = digits.emplace_back();
    auto [step, axis] = basis.split('@');
    bad |= extent.getAsInteger(10, digit.extent) || step.getAsInteger(10, digit.step) ||
           (!axis.empty() && axis.getAsInteger(10, digit.axis)) || digit.extent < 1;
  }
  if (bad)
    return parser.emitError(parser.getNameLoc(), "expected a layout such as (4,8):(2@1,1@0)");
  return success();
}

}  // namespace

Attribute ThreadsAttr::parse(AsmParser& parser, Type) {
  Digits digits;
  if (parser.parseLess() || parse_digits(parser, digits) || parser.parseGreater()) return {};
  return parser.getChecked<ThreadsAttr>(parser.getContext(), ArrayRef<Digit>(digits));
}

void ThreadsAttr::print(AsmPrinter& printer) const {
  printer << '<';
  print_digits(printer, getDigits());
  printer << '>';
}

LogicalResult ThreadsAttr::verify(function_ref<InFlightDiagnostic()> error,
                                  ArrayRef<Digit> digits) {
  for (const Digit& a : digits) {
    if (a.axis == Digit::nowhere) continue;
    if (a.step < 1) return error() << "a step along an axis must be positive";
    for (const Digit& b : digits)
      if (&a != &b && a.axis == b.axis && a.step <= b.step && b.step % (a.step * a.extent) != 0)
        return error() << "threads overlap or leave uneven gaps on axis " << a.axis;
  }
  return success();
}

Attribute StorageAttr::parse(AsmParser& parser, Type) {
  Digits digits;
  int swizzle = 0;
  if (parser.parseLess() || parse_digits(parser, digits) || parser.parseComma() ||
      parser.parseKeyword("swizzle") || parser.parseInteger(swizzle) || parser.parseGreater())
    return {};
  return get(parser.getContext(), digits, swizzle);
}

void StorageAttr::print(AsmPrinter& printer) const {
  printer << '<';
  print_digits(printer, getDigits());
  printer << ", swizzle " << getSwizzle() << '>';
}

}  // namespace kiln::ir
