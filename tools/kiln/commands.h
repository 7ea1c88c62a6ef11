#pragma once

#include "tools/kiln/command_line.h"

// Each is defined in the file of its name, and listed in main.cpp.
namespace kiln::cli {

Command new_command();
Command list_command();
Command run_command();
Command gradcheck_command();
Command compile_command();
Command bench_command();
Command tune_command();
Command profile_command();
Command layout_command();
Command sim_command();
Command cache_command();

}  // namespace kiln::cli
