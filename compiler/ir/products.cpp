#include "compiler/ir/products.h"

#include "compiler/ir/facts.h"

namespace kiln::ir {

MmaAtom scalar_atom(int side) {
  const int m = 4 * side, n = 8 * side;
  return {.name = fmt::format("fma.m{}n{}", m, n),
          .m = m,
          .n = n,
          .k = 1,
          .a = Layout({{8, 4}, side}, {{0, side}, 1}),
          .b = Layout({{8, 4}, side}, {{side, 0}, 1}),
          .c = Layout({{8, 4}, {side, side}}, {{side * m, side}, {1, m}})};
}

namespace {

MmaAtom atom_of(MmaOp op) {
  const std::string name = op.getAtom()->str();
  if (name.starts_with("fma"))
    for (const int side : {4, 2, 1})
      if (MmaAtom atom = scalar_atom(side); atom.name == name) return atom;
  std::optional<MmaAtom> atom = atom_named(target_of(op), name);
  if (!atom) fail(op, "mma: {} has no atom '{}'", target_of(op).name, name);
  return *atom;
}

/// An atom's B is [N,K], and ours is [K,N].
Digits mode_digits(const Layout& layout, int mode, ArrayRef<int64_t> shape, bool swap = false) {
  Digits digits = *digits_of(layout.mode(mode), shape);
  for (Digit& digit : digits)
    if (swap && digit.axis != Digit::nowhere) digit.axis = 1 - digit.axis;
  return digits;
}

SmallVector<Point> values_of(const Layout& layout, ArrayRef<int64_t> shape, bool swap = false) {
  const Digits digits = mode_digits(layout, 1, shape, swap);
  SmallVector<Point> values;
  for (int64_t value = 0; value < layout.mode(1).size(); ++value)
    values.push_back(point_at(digits, value, 2));
  return values;
}

}  // namespace

Product::Product(MmaAtom atom, int along_m, int along_n, int64_t m, int64_t n, int64_t k)
    : atom(std::move(atom)), along_m(along_m), along_n(along_n), m(m), n(n), k(k) {}

Product::Product(MmaOp op)
    : Product(atom_of(op), op.getAlongM(), op.getAlongN(), shape_of(op.getA())[0], shape_of(op)[1],
              shape_of(op.getB())[0]) {
  interleaved = op.getInterleaved();
}

Digits Product::a_threads() const {
  Digits digits = mode_digits(atom.a, 0, {atom.m, atom.k});
  digits.append({{along_m, 0, atom.m}, {along_n}});
  return digits;
}

Digits Product::b_threads() const {
  Digits digits = mode_digits(atom.b, 0, {atom.n, atom.k}, true);
  digits.append({{along_m}, {along_n, 1, group_step()}});
  return digits;
}

Digits Product::c_threads() const {
  Digits digits = mode_digits(atom.c, 0, {atom.m, atom.n});
  digits.append({{along_m, 0, atom.m}, {along_n, 1, group_step()}});
  return digits;
}

Digits Product::position_threads() const {
  return {{4, 1, 1}, {8, 0, 1}, {atom.m / 16 * along_m, 0, 16}, {along_n}};
}

Digits Product::scale_threads(int side) const {
  if (atom.asynchronous) return {{128, 0, 1}, {atom.threads * along_m * along_n / 128}};
  if (side == 0) return {{4}, {8, 0, 1}, {along_m, 0, atom.m}, {along_n}};
  return {{4}, {8, 1, 1}, {along_m}, {along_n, 1, group_step()}};
}

SmallVector<Point> Product::a_values() const { return values_of(atom.a, {atom.m, atom.k}); }
SmallVector<Point> Product::b_values() const { return values_of(atom.b, {atom.n, atom.k}, true); }
SmallVector<Point> Product::c_values() const { return values_of(atom.c, {atom.m, atom.n}); }

}  // namespace kiln::ir
