#pragma once

#include <functional>
#include <vector>

#include "runtime/dtype.h"

// Tiles on the host, and the language's operations on them, straight from their definitions.
namespace kiln::test {

/// Holds every value of every type exactly.
using Number = long double;
using Numbers = std::vector<Number>;
using Index = std::vector<int64_t>;

int64_t count_of(const Index& shape);
void for_each_index(const Index& shape, const std::function<void(const Index&)>& visit);
Index with(Index index, size_t axis, int64_t value);
/// The nearest value of a floating type, or an integer's low bits.
Number fit(DType dtype, Number value);
Number wrap(DType dtype, __int128 value);

struct HostTile {
  DType dtype = f32;
  Index shape;
  Numbers values;  ///< Row-major.

  static HostTile make(DType dtype, const Index& shape,
                       const std::function<Number(const Index&)>& element);
  /// The index broadcasts as in NumPy.
  Number at(const Index& index) const { return values.at(offset_of(index)); }
  Number& at(const Index& index) { return values.at(offset_of(index)); }
  bool contains(const Index& index) const;
  /// The elements along `axis` that `index` is among.
  Numbers line(const Index& index, int axis) const;

 private:
  size_t offset_of(const Index& index) const;
};

}  // namespace kiln::test
