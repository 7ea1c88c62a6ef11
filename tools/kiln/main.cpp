#include <algorithm>
#include <iomanip>
#include <iostream>

#include "runtime/error.h"
#include "tools/kiln/commands.h"

namespace kiln::cli {
namespace {

void print_overview(std::span<const Command> commands, std::ostream& out) {
  out << "usage: kiln COMMAND [ARGUMENT...]\n\n";
  for (const Command& command : commands)
    out << "  " << std::left << std::setw(11) << command.name
        << command.help.substr(0, command.help.find('\n')) << '\n';
  out << "\n`kiln COMMAND --help` says more. The exit status is 2 for bad input, 3 for a finding\n"
         "of the simulator, and 1 for any other failure.\n";
}

bool asks_for_help(const std::string& word) { return word == "--help" || word == "-h"; }

int dispatch(std::span<const std::string> arguments) {
  const std::vector<Command> commands = {
      new_command(),     list_command(),  run_command(),   gradcheck_command(),
      compile_command(), bench_command(), tune_command(),  profile_command(),
      layout_command(),  sim_command(),   cache_command(),
  };
  if (arguments.empty()) {
    print_overview(commands, std::cerr);
    return static_cast<int>(Error::Kind::bad_input);
  }
  const std::string& name = arguments[0];
  if (asks_for_help(name) || name == "help") {
    print_overview(commands, std::cout);
    return 0;
  }
  if (name == "--version") {
    std::cout << "kiln " KILN_VERSION_STRING "\n";
    return 0;
  }
  const auto command = std::ranges::find(commands, name, &Command::name);
  if (command == commands.end())
    throw Error("unknown command '" + name + "'; `kiln --help` lists them");
  if (std::ranges::any_of(arguments, asks_for_help)) {
    std::cout << "usage: kiln " << name << ' ' << command->usage << "\n\n" << command->help << '\n';
    return 0;
  }
  return command->run(CommandLine(arguments.subspan(1), command->options));
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) {
  using kiln::Error;
  try {
    const int status = kiln::cli::dispatch(std::vector<std::string>(argv + 1, argv + argc));
    if (!std::cout.flush()) throw Error("cannot write to standard output", Error::Kind::failure);
    return status;
  } catch (const Error& error) {
    // A finding's first word is its kind, which scripts read.
    std::cerr << (error.kind() == Error::Kind::finding ? "" : "error: ") << error.what() << '\n';
    return static_cast<int>(error.kind());
  } catch (const std::bad_alloc&) {
    std::cerr << "error: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return static_cast<int>(Error::Kind::failure);
}
