#pragma once

#include "compiler/ir/dialect.h"

// Rings of shared buffers that stand in for loads, however they are filled.
namespace kiln::ir {

/// The author's count of stages, or else as many of `per_stage` bytes as fit, up to `most`, beside
/// `once` bytes and what else the launch will need if the loads `staged` get stages. Each
/// of `copies` consumers has those needs.
int count_stages(LaunchOp launch, ArrayRef<LoadOp> staged, int64_t per_stage, int64_t once,
                 int most, int copies = 1);
/// A shared tensor with room for that many of the load's tiles.
Value new_stages(OpBuilder& builder, LoadOp load, int stages);
Value stage_of(OpBuilder& builder, Location where, Value buffer, Value slot);
/// Erases `load`. Its products read the stage where it lies, and other users a load from it.
void read_from_stage(OpBuilder& builder, LoadOp load, Value buffer, Value slot);

}  // namespace kiln::ir
