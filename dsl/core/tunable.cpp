#include "dsl/core/tunable.h"

#include "runtime/internal/knobs.h"
#include "runtime/internal/text.h"

namespace kiln {

int64_t tunable(std::string_view name, const std::vector<int64_t>& candidates,
                std::optional<int64_t> untuned, Location where) try {
  return detail::Knobs::ask(name, candidates, untuned);
} catch (const Error& error) {
  detail::refuse(where.file_name(), ":", where.line(), ": ", error.what());
}

}  // namespace kiln
