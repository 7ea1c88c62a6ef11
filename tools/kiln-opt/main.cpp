// Runs named passes on a file of IR, such as `kiln compile --emit ir` or KILN_DUMP writes.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>

#include "compiler/inspect.h"
#include "runtime/error.h"

namespace {

using kiln::Error;

void print_usage() {
  std::cout << "usage: kiln-opt [--PASS]... [--all] [--locations] [FILE]\n"
               "Parses FILE (or standard input), runs the passes in order, verifies and prints.\n"
               "--all stands for the whole pipeline:\n";
  for (const std::string& name : kiln::detail::pass_names()) std::cout << "  --" << name << '\n';
}

std::string read(const std::string& path) {
  std::ifstream file(path);
  if (path != "-" && !file) throw Error("cannot read " + path);
  return {std::istreambuf_iterator<char>(path == "-" ? std::cin : file), {}};
}

void run(const std::vector<std::string>& words) {
  std::vector<std::string> passes;
  std::string path = "-";
  bool locations = false;
  for (const std::string& word : words) {
    if (word == "--help") return print_usage();
    if (word == "--all")
      std::ranges::copy(kiln::detail::pass_names(), std::back_inserter(passes));
    else if (word == "--locations")
      locations = true;
    else if (word.starts_with("--"))
      passes.push_back(word.substr(2));
    else if (path == "-")
      path = word;
    else
      throw Error("kiln-opt takes one file");
  }
  std::cout << kiln::detail::run_passes(read(path), path, passes, locations);
}

}  // namespace

int main(int count, char** words) try {
  run({words + 1, words + count});
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
