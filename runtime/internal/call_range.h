#pragma once

#include "runtime/internal/variant_table.h"
#include "runtime/ranges.h"

namespace kiln::detail {

/// All the calls that an example and its `SizeRange`s stand for. The example must outlive it.
class CallRange {
 public:
  CallRange(const Interface& interface, const Call& largest, std::span<const SizeRange> ranges);

  /// The variants that serve these calls, from the largest call down. It compiles those that
  /// `table` lacks.
  std::vector<const Executable*> cover(VariantTable& table, const Place& place) const;
  /// `variant`, guarded so that it serves no size outside the ranges. Each guard is a requirement
  /// too, whose message names the range.
  std::shared_ptr<const Variant> confine(const Variant& variant) const;

 private:
  struct Extent {
    int argument, axis;
    int64_t least, most;
    int64_t period;  ///< It falls by one every so many calls.
  };

  /// Gives `use` call number `number`. Number 0 is the example.
  void visit(int64_t number, const std::function<void(const BoundCall&)>& use) const;
  /// Some of these calls, no two of which need the same variant.
  std::vector<int64_t> find_distinct(const VariantTable& table, const Place& place,
                                     const std::vector<int64_t>& numbers) const;

  Call largest_;
  BoundCall bound_;
  std::vector<Extent> extents_;
  int64_t count_ = 1;
};

}  // namespace kiln::detail
