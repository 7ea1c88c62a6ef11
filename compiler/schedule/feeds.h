#pragma once

#include "compiler/analysis/access.h"
#include "compiler/schedule/slice.h"

// Finding the loads that could be made ahead of time.
namespace kiln::ir {

inline constexpr std::string_view written_tensor =
    "the launch also writes to this tensor, or waits for a flag from outside";

/// Loads in one block that share a stage and its barriers: a load joins the stage that its first
/// product reads already.
struct Feed {
  SmallVector<LoadOp, 2> loads;
  SmallVector<MmaOp, 2> products;

  Block* block() const { return loads.front()->getBlock(); }
  /// The innermost loop around it, or null.
  Operation* loop() const { return loads.front()->getParentOfType<LoopLikeOpInterface>(); }
  /// Whether it has a loop, with none of the `others` in a loop inside that.
  bool is_innermost(ArrayRef<Feed> others) const;
  int64_t bytes() const;
};

/// Those of `scope`, which is a launch with no roles or a role. It adds what they need to `slice`,
/// and explains each load that it leaves out.
SmallVector<Feed> find_feeds(Operation* scope, Slice& slice);
/// The same, for a question that changes and explains nothing.
SmallVector<Feed> quietly_find_feeds(Operation* scope);
/// The other tiles that are loaded after the last loop, such as a residual. It has no products.
Feed find_epilogue(ArrayRef<Feed> feeds, Slice& slice);

/// Whether every copy is sure to be TMA's, so that one thread can be the producer.
bool are_all_tma(ArrayRef<Feed> feeds);
/// The blocks of the innermost feeds: those whose products a schedule orders.
llvm::SmallSetVector<Block*, 2> innermost_blocks(ArrayRef<Feed> feeds);
/// Whether a load is only the left operand of products in a loop that comes after it.
bool can_hold(LoadOp load);
/// In the registers of all threads together.
int64_t words_to_hold(Value tile);

}  // namespace kiln::ir
