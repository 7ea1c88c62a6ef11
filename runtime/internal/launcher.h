#pragma once

#include "runtime/internal/executable.h"
#include "runtime/internal/replay.h"

// The steps of a call after its variant is selected.
namespace kiln::detail {

/// Throws if a tensor is on another device. It comes before compiling, which is slow.
void check_devices(const BoundCall& call, const Device& device);

size_t workspace_bytes(const Executable& executable, const BoundCall& call, Device& device,
                       Values& values);

/// Makes every remaining check, and only then launches.
void launch(const Executable& executable, const BoundCall& call, Device& device, void* stream,
            WorkspaceView workspace, Values& values, const Replay& replay);

}  // namespace kiln::detail
