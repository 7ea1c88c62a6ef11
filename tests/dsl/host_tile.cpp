#include "tests/dsl/host_tile.h"

namespace kiln::test {

int64_t count_of(const Index& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

void for_each_index(const Index& shape, const std::function<void(const Index&)>& visit) {
  Index index(shape.size());
  for (int64_t left = count_of(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

Index with(Index index, size_t axis, int64_t value) {
  index.at(axis) = value;
  return index;
}

Number wrap(DType dtype, __int128 value) {
  if (is_float(dtype)) return fit(dtype, static_cast<Number>(value));
  if (dtype == boolean) return value != 0 ? 1 : 0;
  const __int128 size = __int128{1} << 8 * size_of(dtype), low = value & (size - 1);
  return static_cast<Number>(is_signed(dtype) && low >= size / 2 ? low - size : low);
}

Number fit(DType dtype, Number value) {
  if (!is_float(dtype)) return wrap(dtype, static_cast<__int128>(value));
  alignas(8) char element[8];
  encode(dtype, static_cast<double>(value), element);
  return decode(dtype, element);
}

HostTile HostTile::make(DType dtype, const Index& shape,
                        const std::function<Number(const Index&)>& element) {
  HostTile tile{dtype, shape};
  for_each_index(shape, [&](const Index& i) { tile.values.push_back(fit(dtype, element(i))); });
  return tile;
}

bool HostTile::contains(const Index& index) const {
  for (size_t axis = 0; axis < shape.size(); ++axis)
    if (index[axis] < 0 || index[axis] >= shape[axis]) return false;
  return true;
}

Numbers HostTile::line(const Index& index, int axis) const {
  Numbers elements;
  for (Index i = with(index, axis, 0); i[axis] < shape[axis]; ++i[axis]) elements.push_back(at(i));
  return elements;
}

size_t HostTile::offset_of(const Index& index) const {
  size_t offset = 0;
  for (size_t axis = 0, skipped = index.size() - shape.size(); axis < shape.size(); ++axis)
    offset = offset * shape[axis] + (shape[axis] == 1 ? 0 : index[skipped + axis]);
  return offset;
}

}  // namespace kiln::test
