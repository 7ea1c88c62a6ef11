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
  std::cout << "usage: kiln-opt [--PASS]... [--all] [--locations] [--split-input-file] [FILE]\n"
               "Parses FILE (or standard input), runs the passes in order, verifies and prints.\n"
               "--split-input-file takes each part between lines of `// -----` by itself.\n"
               "--all stands for the whole pipeline:\n";
  for (const std::string& name : kiln::detail::pass_names()) std::cout << "  --" << name << '\n';
}

std::string read(const std::string& path) {
  std::ifstream file(path);
  if (path != "-" && !file) throw Error("cannot read " + path);
  return {std::istreambuf_iterator<char>(path == "-" ? std::cin : file), {}};
}

/// Says whether there was no error.
bool run(const std::vector<std::string>& words) {
  std::vector<std::string> passes;
  std::string path = "-";
  bool locations = false, split = false;
  for (const std::string& word : words) {
    if (word == "--help") {
      print_usage();
      return true;
    }
    if (word == "--all")
      std::ranges::copy(kiln::detail::pass_names(), std::back_inserter(passes));
    else if (word == "--locations")
      locations = true;
    else if (word == "--split-input-file")
      split = true;
    else if (word.starts_with("--"))
      passes.push_back(word.substr(2));
    else if (path == "-")
      path = word;
    else
      throw Error("kiln-opt takes one file");
  }
  const std::string text = read(path);
  bool succeeded = true;
  for (size_t begin = 0, end = 0; end != std::string::npos; begin = end) {
    end = split ? text.find("\n// -----", begin + 1) : std::string::npos;
    // Blank lines stand in for the earlier parts, so that errors name the file's own lines.
    const std::string blanks(std::ranges::count(std::string_view(text).substr(0, begin), '\n'),
                             '\n');
    try {
      std::cout << kiln::detail::run_passes(blanks + text.substr(begin, end - begin), path, passes,
                                            locations);
    } catch (const Error& error) {
      std::cerr << "error: " << error.what() << '\n';
      succeeded = false;
    }
  }
  return succeeded;
}

}  // namespace

int main(int count, char** words) try {
  return run({words + 1, words + count}) ? 0 : 2;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
