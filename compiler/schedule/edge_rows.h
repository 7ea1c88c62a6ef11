#pragma once

#include "compiler/ir/dialect.h"

namespace kiln::ir {

/// Whether a loop makes this copy once in each iteration, into the next stage of a ring that
/// nothing else writes, and always of the same rows, some of which may be past the tensor's end.
bool repeats_padding(CopyOp copy, LaunchOp launch);
/// Has such a copy zero those rows only in its first `stages` iterations.
void pad_once(CopyOp copy, int stages);

}  // namespace kiln::ir
