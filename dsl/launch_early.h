#pragma once

#include "core/host.h"
#include "schedule.h"

namespace kiln {

/// A launch that is set up while the one before it ends, which saves a microsecond or two. Its body
/// still runs after that one.
inline void launch_early(LaunchOptions options, const std::function<void()>& body,
                         Location where = Location::current()) {
  options.dependent = true;
  const auto in_order = [&] {
    start_next_launch();
    wait_for_previous_launch();
    body();
  };
  launch(options, in_order, where);
}

}  // namespace kiln
