#pragma once

#include "compiler/ir/facts.h"

namespace kiln::ir {

/// On a launch: the fields of its schedule that are settled. `choose-schedule` fills in the rest,
/// and lists the next best schedules beside it.
inline constexpr llvm::StringLiteral schedule_attribute = "kiln.schedule";
inline constexpr llvm::StringLiteral runners_up_attribute = "kiln.runners_up";
/// On a product: the iterations by which it runs late.
inline constexpr llvm::StringLiteral lag_attribute = "kiln.lag";

/// On any operation: the number of the role that is to run it.
inline constexpr llvm::StringLiteral role_attribute = "kiln.role";

/// How a launch's loops of products run. Only `parts` and `stream_k` change a result, by the order
/// of its sums. docs/schedules.md describes each field.
struct Schedule {
  static constexpr int most_lag = 7, most_roles = 4;

  /// Refuses unknown fields and values. Absent fields keep their defaults.
  static Schedule of(LaunchOp launch, DictionaryAttr settled);
  static Schedule of(LaunchOp launch) {
    return of(launch, launch->getAttrOfType<DictionaryAttr>(schedule_attribute));
  }
  DictionaryAttr to_attribute(MLIRContext* context) const;
  /// Such as "split=1 overlap=1 lag2=1", without the fields that are 0.
  std::string to_string() const;
  /// Whether it has the value of each field of `settled`, which may be null.
  bool agrees_with(DictionaryAttr settled) const;

  bool splits_sums() const { return parts > 1 || stream_k; }
  int lag_of(size_t product) const { return product < lags.size() ? lags[product] : 0; }
  int deepest_lag() const { return lags.empty() ? 0 : *llvm::max_element(lags); }
  int fewest_stages() const { return std::max(2, deepest_lag() + 1); }

  int persistent = 0;  ///< Resident blocks loop over the grid.
  int pairs = 0;       ///< They form clusters of two, which share operands by multicast.
  int parts = 0;  ///< So many blocks of a cluster share the loop's iterations, and add their sums.
  int stream_k = 0;       ///< Persistent blocks do that for the tiles of the last wave.
  int alternate = 0;      ///< Two consumers take the tiles in turn, if there is room for both.
  int occupancy = 0;      ///< With 2, two blocks share an SM.
  int split = 0;          ///< Each warpgroup is a consumer of its own, with a share of the rows.
  int hold = 0;           ///< Left operands that the loop does not change stay in registers.
  int overlap = 0;        ///< Products run beside the work that does not need them.
  int turns = 0;          ///< The consumers start their products in turn.
  int epilogue = 0;       ///< The producer also loads the tiles that follow the last loop.
  int stages = 0;         ///< Of the innermost rings; 0 for as many as fit.
  SmallVector<int> lags;  ///< For each product of a loop, in the author's order.
};

}  // namespace kiln::ir
