#include "compiler/ir/dialect.h"

#include "compiler/ir/distribution.h"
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

/// Reads a layout of constants, in quotes. With `by_mode`, mode i holds the digits of axis i;
/// without, the strides name their axes.
ParseResult parse_digits(AsmParser& parser, Digits& digits, bool by_mode) {
  std::string text;
  if (parser.parseString(&text)) return failure();
  try {
    for (int axis = 0; const Layout& mode : parse_layout(text).modes()) {
      for (const auto& [extent, stride] : mode.leaves())
        digits.push_back({extent, by_mode ? axis : stride.axis(), stride});
      ++axis;
    }
  } catch (const Error& error) {
    return parser.emitError(parser.getNameLoc(), "expected a layout: ") << error.what();
  }
  return success();
}

}  // namespace

Attribute ThreadsAttr::parse(AsmParser& parser, Type) {
  Digits digits;
  if (parser.parseLess() || parse_digits(parser, digits, false) || parser.parseGreater()) return {};
  return parser.getChecked<ThreadsAttr>(parser.getContext(), ArrayRef<Digit>(digits));
}

void ThreadsAttr::print(AsmPrinter& printer) const {
  std::vector<Layout> modes;
  for (const Digit& digit : getDigits())
    modes.emplace_back(digit.extent, Int(digit.step).along(digit.axis));
  printer << "<\"" << to_string(Layout::of(modes)) << "\">";
}

LogicalResult ThreadsAttr::verify(function_ref<InFlightDiagnostic()> error,
                                  ArrayRef<Digit> digits) {
  for (const Digit& a : digits) {
    if (a.axis == Digit::nowhere ? a.step != 0 : a.step < 1)
      return error() << "a stride is 0, or else positive and along an axis";
    if (a.axis == Digit::nowhere) continue;
    for (const Digit& b : digits)
      if (&a != &b && a.axis == b.axis && a.step <= b.step && b.step % (a.step * a.extent) != 0)
        return error() << "threads overlap or leave uneven gaps on axis " << a.axis;
  }
  return success();
}

Attribute StorageAttr::parse(AsmParser& parser, Type) {
  Digits digits;
  int swizzle = 0;
  if (parser.parseLess() || parse_digits(parser, digits, true) || parser.parseComma() ||
      parser.parseKeyword("swizzle") || parser.parseInteger(swizzle) || parser.parseGreater())
    return {};
  return get(parser.getContext(), digits, swizzle);
}

void StorageAttr::print(AsmPrinter& printer) const {
  printer << "<\"" << to_string(storage_layout(*this)) << "\", swizzle " << getSwizzle() << '>';
}

}  // namespace kiln::ir
