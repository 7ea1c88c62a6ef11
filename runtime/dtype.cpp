#include "kiln/runtime/dtype.h"
