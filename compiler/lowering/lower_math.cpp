// Picks PTX's instruction, or libdevice's function, for the math that LLVM has no exact form of.
// LLVM has no fp8 either, so those values become bytes.
//
//   math.exp2 %x {kiln.rounding = "approximate"}   =>   kiln.map "ex2.approx.f32 $0, $1;" %x
//   math.erf %x                                    =>   kiln.map "__nv_erff" %x

#include "compiler/ir/facts.h"
#include "compiler/ir/math.h"
#include "compiler/passes/passes.h"
#include "llvm/ADT/StringSwitch.h"

namespace kiln::ir {

namespace {

bool is_fp8(Type type) { return isa<Float8E4M3FNType, Float8E5M2Type>(getElementTypeOrSelf(type)); }

std::string ptx_type(Value value, bool is_unsigned = false) {
  const Type type = getElementTypeOrSelf(value);
  if (is_fp8(type)) return isa<Float8E5M2Type>(type) ? "e5m2" : "e4m3";
  const char* kind = type.isBF16() ? "bf" : isa<FloatType>(type) ? "f" : is_unsigned ? "u" : "s";
  return kind + std::to_string(type.getIntOrFloatBitWidth());
}

void replace(Operation* op, ValueRange inputs, const std::string& text, bool paired = false) {
  OpBuilder builder(op);
  const Value result = op->getResults().back();
  auto map = MapOp::create(builder, op->getLoc(), result.getType(), text, inputs, paired);
  Value(result).replaceAllUsesWith(map.getResult(0));
  if (op->use_empty()) op->erase();
}

/// The hardware only saturates. The code after the largest number is infinity in e5m2 and NaN in
/// e4m3, and a tie between the two goes to the even one.
std::string to_fp8(Operation* op) {
  const std::string type = ptx_type(op->getResult(0));
  std::string text = fmt::format("cvt.rn.satfinite.{}x2.f32 $0, $2, $1;", type);
  if (op->hasAttr(saturate_attribute)) return text;
  const bool wide = type == "e5m2";
  for (const int half : {0, 1})
    text +=
        fmt::format("\nabs.f32 size, ${};\nsetp.{}.f32 over, size, {};\n@over add.u16 $0, $0, {};",
                    half + 1, wide ? "ge" : "gt", wide ? "61440.0" : "464.0", 1 << 8 * half);
  return "{\n.reg .f32 size;\n.reg .pred over;\n" + text + "\n}";
}

bool is_one(Value value) {
  if (auto splat = value.getDefiningOp<SplatOp>()) value = splat.getSource();
  return matchPattern(value, m_OneFloat());
}

void lower_rounded(Operation* op, StringRef rounding) {
  const char* mode = llvm::StringSwitch<const char*>(rounding)
                         .Case("approximate", "approx")
                         .Case("zero", "rz")
                         .Case("down", "rm")
                         .Case("up", "rp")
                         .Default("rn");
  const Value result = op->getResult(0);
  ValueRange inputs = op->getOperands();
  if (isa<CastOpInterface>(op))
    return replace(op, inputs,
                   fmt::format("cvt.{}{}.{}.{} $0, $1;", mode,
                               isa<arith::FPToSIOp, arith::FPToUIOp>(op) ? "i" : "",
                               ptx_type(result, isa<arith::FPToUIOp>(op)),
                               ptx_type(inputs[0], isa<arith::UIToFPOp>(op))));
  StringRef name = op->getName().stripDialect().rtrim('f');
  name = name == "exp2" ? "ex2" : name == "log2" ? "lg2" : name;
  if (name == "div" && is_one(inputs[0])) {
    name = "rcp";
    inputs = inputs.drop_front();
  }
  std::string text = fmt::format("{}.{}{}.{} $0", name.str(), mode,
                                 op->hasAttr(flush_attribute) ? ".ftz" : "", ptx_type(result));
  for (size_t i = 1; i <= inputs.size(); ++i) text += fmt::format(", ${}", i);
  replace(op, inputs, text + ";");
}

void lower_math_op(Operation* op) {
  if (op->getNumOperands() == 0 || op->getNumResults() == 0) return;
  const ValueRange inputs = op->getOperands();
  if (auto rounding = op->getAttrOfType<StringAttr>(rounding_attribute)) {
    lower_rounded(op, rounding);
  } else if (isa<Tf32Op>(op)) {
    replace(op, inputs, "cvt.rna.tf32.f32 $0, $1;");
  } else if (isa<arith::TruncFOp>(op) && is_fp8(op->getResult(0).getType())) {
    replace(op, inputs, to_fp8(op), true);
  } else if (isa<arith::ExtFOp>(op) && is_fp8(inputs[0].getType())) {
    replace(op, inputs, fmt::format("cvt.rn.f16x2.{}x2 $0, $1;", ptx_type(inputs[0])), true);
  } else if (isa<arith::MulSIExtendedOp, arith::MulUIExtendedOp>(op)) {
    replace(
        op, inputs,
        fmt::format("mul.hi.{} $0, $1, $2;", ptx_type(inputs[0], isa<arith::MulUIExtendedOp>(op))));
  } else if (isa<arith::RemFOp>(op) ||
             (isa<math::MathDialect>(op->getDialect()) &&
              !isa<math::AbsFOp, math::CopySignOp, math::FloorOp, math::CeilOp, math::RoundEvenOp,
                   math::CtPopOp, math::CountLeadingZerosOp>(op))) {
    const StringRef name = isa<arith::RemFOp>(op)  ? "fmod"
                           : isa<math::PowFOp>(op) ? "pow"
                                                   : op->getName().stripDialect();
    replace(op, inputs, "__nv_" + name.str() + (ptx_type(inputs[0]) == "f32" ? "f" : ""));
  }
}

}  // namespace

void lower_math(LaunchOp launch) {
  // Launches share the program's constants, so the first one does all of them.
  Operation* program = launch->getParentOp();
  program->walk(lower_math_op);
  const Type byte = IntegerType::get(launch.getContext(), 8);
  program->walk([&](arith::ConstantOp op) {
    if (is_fp8(op.getType()))
      op.setValueAttr(
          IntegerAttr::get(byte, cast<FloatAttr>(op.getValue()).getValue().bitcastToAPInt()));
  });
  AttrTypeReplacer bytes;
  bytes.addReplacement([&](FloatType type) { return std::optional(is_fp8(type) ? byte : type); });
  bytes.recursivelyReplaceElementsIn(program, /*replaceAttrs=*/false, /*replaceLocs=*/false,
                                     /*replaceTypes=*/true);
  program->walk([](arith::BitcastOp op) {
    if (op.getIn().getType() != op.getType()) return;
    op.replaceAllUsesWith(op.getIn());
    op.erase();
  });
}

}  // namespace kiln::ir
