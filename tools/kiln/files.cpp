#include "tools/kiln/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>

#include "runtime/error.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const std::string& action, const std::string& path, int code = errno) {
  const bool machine_fault = code == ENOSPC || code == EIO || code == EDQUOT || code == EFBIG;
  throw Error("cannot " + action + " " + path + ": " + std::strerror(code),
              machine_fault ? Error::Kind::failure : Error::Kind::bad_input);
}

void write_and_close(std::FILE* file, const FileContents& contents) {
  if (!file) refuse("write", contents.path);
  const size_t written = std::fwrite(contents.bytes.data(), 1, contents.bytes.size(), file);
  if (std::fclose(file) != 0 || written != contents.bytes.size()) refuse("write", contents.path);
}

/// Files written under temporary names, which are removed unless they are committed.
class Staging {
 public:
  ~Staging() {
    for (const Move& move : moves_) std::remove(move.from.c_str());
  }

  void add(const FileContents& contents, const fs::file_status& existing) {
    std::error_code unresolved;
    fs::path place = fs::weakly_canonical(fs::absolute(contents.path), unresolved);
    if (unresolved) refuse("write", contents.path, unresolved.value());
    if (fs::exists(existing) && access(place.c_str(), W_OK) != 0) refuse("write", contents.path);
    for (const Move& move : moves_)
      if (move.to == place) throw Error(contents.path + " is named as an output twice");
    const fs::path temporary = place.parent_path() / (".kiln-" + std::to_string(getpid()) + "-" +
                                                      std::to_string(moves_.size()));
    std::FILE* file = std::fopen(temporary.c_str(), "wbx");
    if (!file) refuse("write", contents.path);
    moves_.push_back({temporary, std::move(place)});
    write_and_close(file, contents);
    if (fs::exists(existing)) fs::permissions(temporary, existing.permissions());
  }

  void commit() {
    for (; !moves_.empty(); moves_.pop_back())
      if (std::rename(moves_.back().from.c_str(), moves_.back().to.c_str()) != 0)
        refuse("write", moves_.back().to);
  }

 private:
  struct Move {
    fs::path from, to;
  };
  std::vector<Move> moves_;
};

}  // namespace

std::string read_file(const std::string& path, size_t limit) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             std::fclose);
  if (!file) refuse("read", path);
  std::string bytes;
  char chunk[1 << 16];
  while (const size_t count = std::fread(chunk, 1, sizeof chunk, file.get())) {
    bytes.append(chunk, count);
    if (bytes.size() > limit)
      throw Error(path + " is longer than the limit of " + std::to_string(limit) + " bytes");
  }
  if (std::ferror(file.get())) refuse("read", path);
  return bytes;
}

std::optional<std::string> read_line(size_t limit) {
  std::string line;
  int c = std::getchar();
  if (c == EOF) return std::nullopt;
  for (; c != EOF && c != '\n'; c = std::getchar())
    if (line.size() <= limit) line += static_cast<char>(c);
  return line;
}

void write_files(const std::vector<FileContents>& files) {
  Staging staging;
  std::vector<const FileContents*> streams;
  for (const FileContents& contents : files) {
    if (contents.path.empty()) throw Error("an output's name is empty");
    std::error_code absent;
    const fs::file_status existing = fs::status(contents.path, absent);
    if (fs::is_directory(existing)) refuse("write", contents.path, EISDIR);
    if (contents.path == "-" || fs::is_other(existing))
      streams.push_back(&contents);
    else
      staging.add(contents, existing);
  }
  for (const FileContents* contents : streams) {
    if (contents->path == "-")
      std::cout << contents->bytes;
    else
      write_and_close(std::fopen(contents->path.c_str(), "wb"), *contents);
  }
  staging.commit();
}

}  // namespace kiln::cli
