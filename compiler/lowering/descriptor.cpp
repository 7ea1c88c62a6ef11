#include "compiler/lowering/descriptor.h"

namespace kiln::ir {

Descriptor::Descriptor(Lowering& at, Operation* op, Value window, int depth, Value start)
    : access_(window),
      storage_(access_.alloc),
      k_axis_(access_.axes[depth]),
      x_axis_(access_.axes[1 - depth]) {
  const int inner = storage_.inner_axis(), width = storage_.swizzle() ? storage_.swizzle() : 16;
  const int outer = inner == k_axis_ ? x_axis_ : k_axis_;
  transposed = inner == x_axis_;
  // A descriptor has one stride between groups of eight rows, and one between boxes.
  const auto is_even = [&](int axis, int64_t group) {
    const Digits digits = storage_.digits_on(axis);
    return digits.size() == 1 || (digits.size() == 2 && digits.front().extent == group);
  };
  if ((inner != k_axis_ && !(transposed && access_.bytes == 2)) ||
      storage_.inner_extent() * access_.bytes != width || storage_.offset(outer, 1) != width ||
      !is_even(outer, 8) || !is_even(inner, storage_.inner_extent()) ||
      !is_multiple_of(access_.origin[outer], 8) ||
      !is_multiple_of(access_.origin[inner],
                      (transposed ? width : std::min(width, 32)) / access_.bytes))
    fail(op,
         "mma: tensor cores cannot read '{}' as it is laid out or from where its window starts\n"
         "  rows must be as wide as the swizzle, and a window must start on a multiple of 8 rows",
         access_.alloc.getName().str());
  const int64_t next_box = storage_.offset(inner, storage_.inner_extent()),
                eight_rows = storage_.offset(outer, 8);
  const bool swapped = transposed && !storage_.swizzle();
  const int64_t leading = swapped ? eight_rows : next_box, stride = swapped ? next_box : eight_rows;
  const int mode = width == 128 ? 1 : width == 64 ? 2 : width == 32 ? 3 : 0;
  high = static_cast<uint32_t>(stride >> 4) | static_cast<uint32_t>(mode) << 30;
  if (at.target.tensor_memory) high |= 1U << 14;  // The format's version.

  // A constant origin can lie inside a box, so it joins the offset of each step.
  Access moved = access_;
  if (const std::optional<int64_t> known = constant_of(moved.origin[k_axis_])) {
    k_origin_ = *known;
    moved.origin[k_axis_] = at.i32(0);
  } else if (!is_multiple_of(moved.origin[k_axis_], storage_.period(k_axis_))) {
    fail(op, "mma: a window that moves along K must move by multiples of {} elements",
         storage_.period(k_axis_));
  }
  moved.origin[x_axis_] = at.add(moved.origin[x_axis_], start);
  low = at.add(at.div(at.bit_and(unswizzled_address(at, moved), 0x3ffff), 16),
               ((leading >> 4) & 0x3fff) << 16);
}

std::string Descriptor::text(const char* name, size_t operand, int64_t x, int64_t k) const {
  const int64_t step = (storage_.offset(x_axis_, x) + storage_.offset(k_axis_, k_origin_ + k)) >> 4;
  return fmt::format("add.u32 low, ${}, {};\nmov.b64 {}, {{low, 0x{:x}}};\n", operand, step, name,
                     high);
}

}  // namespace kiln::ir
