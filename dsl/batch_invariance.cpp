#include "dsl/batch_invariance.h"

#include "runtime/internal/knobs.h"

namespace kiln {

bool batch_invariant() { return detail::Knobs::ask_batch_invariance(); }

}  // namespace kiln
