#pragma once

#include "compiler/ir/dialect.h"

// An asynchronous copy fills with zeros what a load would pad.
namespace kiln::ir {

/// Other than those zeros.
bool has_padding(LoadOp load);
/// Gives the users of a load with no indices its padding, whatever it loads there.
void restore_padding(LoadOp load);

}  // namespace kiln::ir
