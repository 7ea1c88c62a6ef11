#include "compiler/passes/first_fit.h"

namespace kiln::ir {

int64_t place_first_fit(MutableArrayRef<Allocation> allocations, bool overlay) {
  llvm::stable_sort(allocations, [](const Allocation& a, const Allocation& b) {
    return std::pair(a.alignment, a.size) > std::pair(b.alignment, b.size);
  });
  int64_t total = 0;
  SmallVector<const Allocation*> placed;  // By offset.
  for (Allocation& own : allocations) {
    own.offset = 0;
    for (const Allocation* other : placed) {
      const bool apart = (own.last < other->first || other->last < own.first) &&
                         (!own.owner || !other->owner || own.owner == other->owner);
      if (!(overlay && apart) && other->offset < own.offset + own.size)
        own.offset = std::max(own.offset, round_up(other->offset + other->size, own.alignment));
    }
    placed.insert(
        llvm::partition_point(placed, [&](const Allocation* a) { return a->offset <= own.offset; }),
        &own);
    own.op->setAttr("offset", Builder(own.op).getI32IntegerAttr(static_cast<int>(own.offset)));
    total = std::max(total, own.offset + own.size);
  }
  return total;
}

std::string describe(ArrayRef<Allocation> allocations, StringRef unit) {
  std::string lines;
  for (const Allocation& part : allocations.take_front(6))
    lines +=
        fmt::format("\n  {} {} for '{}' ({})", part.size, unit.str(),
                    part.op->getAttrOfType<StringAttr>("name").str(), describe(part.op->getLoc()));
  return lines;
}

}  // namespace kiln::ir
