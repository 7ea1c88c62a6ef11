#pragma once

#include "pipeline.h"

namespace kiln {

/// Carries lists of integer scalars from one role to all copies of another, in order: how a role
/// that schedules work tells the others. Declare it before the roles.
class KILN_API Channel {
 public:
  /// Each message has `length` integers, and the sender can be `depth` messages ahead.
  explicit Channel(int length, int depth = 2, Location where = Location::current());

  void send(const Values& message, Location where = Location::current()) const;
  /// As values of the index type.
  Values receive(Location where = Location::current()) const;

 private:
  int length_;
  Pipeline slots_;
};

}  // namespace kiln
