#pragma once

// All that a kernel's author includes.

#include "kiln/dsl/control.h"
#include "kiln/dsl/debug.h"
#include "kiln/dsl/host.h"
#include "kiln/dsl/jit.h"
#include "kiln/dsl/math.h"
#include "kiln/dsl/memory.h"
#include "kiln/dsl/mma.h"
#include "kiln/dsl/pipeline.h"
#include "kiln/dsl/random.h"
#include "kiln/dsl/reduce.h"
#include "kiln/dsl/rows.h"
#include "kiln/dsl/schedule.h"
#include "kiln/dsl/scheduler.h"
#include "kiln/dsl/shape.h"
#include "kiln/dsl/threads.h"
#include "kiln/dsl/tiled.h"
#include "kiln/dsl/tiling.h"
#include "kiln/dsl/tunable.h"
#include "kiln/runtime/error.h"
