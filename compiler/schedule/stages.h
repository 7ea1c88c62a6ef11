#pragma once

#include "compiler/ir/builder.h"
#include "compiler/passes/shared_room.h"
#include "compiler/schedule/schedule.h"

// Rings of shared buffers that stand in for loads, however they are filled.
namespace kiln::ir {

/// What a launch would leave free under this schedule, with so many stages.
SharedRoom room_with(LaunchOp launch, const Schedule& schedule, int stages);

/// How deep the rings can be that take `per_stage` bytes for each stage, beside those that take
/// `once`. What else needs shared memory is measured with the fewest stages.
class StageRoom {
 public:
  StageRoom(LaunchOp launch, int64_t per_stage, int64_t once);

  /// The author's count, or else as many as fit beside `copies` of the consumer, up to `most`.
  /// `taken` more bytes are not there for them.
  int stages(int most, int copies = 1, int64_t taken = 0) const;

 private:
  int asked_;
  int64_t per_stage_, all_;
  int tried_ = 0;
  SharedRoom room_;  // With `tried_` stages and one consumer.
};

/// On the buffers of a ring that the compiler fills and releases.
inline constexpr llvm::StringLiteral stages_attribute = "kiln.stages";

/// A shared tensor with room for that many of the load's tiles.
Value new_stages(IrBuilder at, LoadOp load, int stages);
Value stage_of(IrBuilder& at, Value buffer, Value slot);
/// What reads the stages in this slot.
SmallVector<Operation*> readers_of_stage(Value slot);
/// Copies to a stage what `load` would load, had it the operands that `values` gives.
CopyOp copy_to_stage(IrBuilder at, LoadOp load, const IRMapping& values, Value buffer, Value slot);
/// Erases `load`. Its products read the stage where it lies, and other users a load from it. With
/// `hold`, all read that load.
void read_from_stage(IrBuilder at, LoadOp load, Value buffer, Value slot, bool hold = false);

}  // namespace kiln::ir
