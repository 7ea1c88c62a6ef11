#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::cli {

/// Refuses a file that is longer than `limit` bytes, as /dev/zero is.
std::string read_file(const std::string& path, size_t limit);

/// The next line of standard input. Past `limit` bytes it is cut to one byte more than that.
std::optional<std::string> read_line(size_t limit);

struct FileContents {
  std::string path;  ///< "-" is standard output.
  std::string bytes;
};

/// No regular file is replaced until all of them have been written in full beside their places.
void write_files(const std::vector<FileContents>& files);

}  // namespace kiln::cli
