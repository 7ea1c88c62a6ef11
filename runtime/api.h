#pragma once

#include "version.h"

// Kiln's shared libraries hide every symbol that is not marked with this.
#define KILN_API __attribute__((visibility("default")))
