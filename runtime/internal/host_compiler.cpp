#include "runtime/internal/host_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <optional>

#include "runtime/internal/disk_cache.h"
#include "runtime/internal/shared_library.h"
#include "runtime/internal/text.h"
#include "runtime/internal/wire.h"

namespace kiln::detail {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return access(name.c_str(), X_OK) == 0 ? name : "";
  for (const std::string& folder : split(environment("PATH"), ':')) {
    if (std::string path = folder + "/" + name; access(path.c_str(), X_OK) == 0) return path;
  }
  return {};
}

/// $CXX may be one path with spaces in it, or words such as "ccache g++".
Words host_compiler() {
  const std::string given = environment("CXX");
  Words words = split(given, ' ');
  if (words.empty()) {
    for (const char* name : {"c++", "g++", "clang++"}) {
      if (std::string path = find_program(name); !path.empty()) return {path};
    }
    refuse("there is no C++ compiler on PATH; install one, or set CXX");
  }
  if (std::string path = find_program(given); !path.empty()) return {path};
  words[0] = find_program(words[0]);
  if (words[0].empty()) refuse("CXX is '", given, "', which is not a program");
  return words;
}

// Found at start-up: the path may be relative to a working directory that changes later.
const fs::path own_folder = [] {
  std::error_code ignored;
  return fs::canonical(path_of_library(&own_folder), ignored).parent_path();
}();

Words link_flags() {
  Words flags = {"-shared", "-Wl,--as-needed,-z,defs", "-Xlinker", "-rpath", "-Xlinker",
                 own_folder};
  for (const char* name : {"libkiln-kernels", "libkiln", "libkiln-runtime"}) {
    const fs::path library = own_folder / concat(name, ".so." KILN_ABI_STRING);
    if (!identity_of_file(library).empty()) flags.push_back(library);
  }
  return flags;
}

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

struct TemporaryFolder {
  TemporaryFolder() : path(environment("TMPDIR")) {
    path = (path.empty() ? "/tmp" : path) + "/kiln-XXXXXX";
    if (mkdtemp(path.data()) == nullptr) fail("cannot make ", path, ": ", system_error_text());
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  std::string path;
};

/// Runs a program with no shell. Returns whether it succeeded.
bool run(Words command, const std::string& input, const std::string& log) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, input.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) refuse("cannot run ", command[0], ": ", system_error_text());
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

/// The files that a Make rule, as compilers write it, depends on.
Words prerequisites(std::string_view rule) {
  Words files(1);
  for (size_t at = rule.find(':') + 1; at < rule.size(); ++at) {
    const char c = rule[at], next = at + 1 < rule.size() ? rule[at + 1] : '\n';
    if ((c == '\\' && (next == ' ' || next == '#')) || (c == '$' && next == '$')) {
      files.back() += rule[++at];
    } else if (c != ' ' && c != '\n' && (c != '\\' || next != '\n')) {
      files.back() += c;
    } else {
      files.emplace_back();
    }
  }
  std::erase(files, "");
  return files;
}

std::string digest_of_file(const std::string& path) {
  try {
    return digest(read_whole_file(path));
  } catch (const Error&) {
    return {};
  }
}

// A cache entry is a line "digest path" for each file that was read, a NUL, and the library.

/// Empty if a file changed while the compiler ran, since it is then unknown what was compiled.
std::string list_inputs(const Words& files, timespec started) {
  std::string lines;
  for (const std::string& file : files) {
    const std::string sum = digest_of_file(file);
    struct stat status{};
    if (sum.empty() || stat(file.c_str(), &status) != 0 ||
        std::pair(status.st_ctim.tv_sec, status.st_ctim.tv_nsec) >=
            std::pair(started.tv_sec, started.tv_nsec)) {
      return {};
    }
    lines += concat(sum, " ", file, "\n");
  }
  return lines;
}

bool inputs_are_unchanged(const std::string& lines) {
  for (const std::string& line : split(lines, '\n')) {
    const size_t space = line.find(' ');
    if (digest_of_file(line.substr(space + 1)) != line.substr(0, space)) return false;
  }
  return true;
}

/// A time that parts files saved so far from those saved later. Files are stamped from a clock
/// that ticks slowly, so this waits for it.
timespec next_tick() {
  timespec now{}, tick{};
  clock_gettime(CLOCK_REALTIME, &now);
  clock_getres(CLOCK_REALTIME_COARSE, &tick);
  tick.tv_nsec *= 2;
  nanosleep(&tick, nullptr);
  return now;
}

std::string first_errors(const std::string& log) {
  constexpr size_t most_lines = 12, most_columns = 300;
  Words lines = split(log, '\n');
  size_t first = 0;
  while (first < lines.size() && lines[first].find("error") == std::string::npos) ++first;
  if (first == lines.size()) first = 0;
  // An error in a header is preceded by the lines that reached it. They follow it here.
  const size_t end = std::min(lines.size(), first + most_lines);
  Words shown(lines.begin() + first, lines.begin() + end);
  for (size_t i = first - std::min<size_t>(first, 4); i < first; ++i)
    if (lines[i].find(" from ") != std::string::npos) shown.push_back(lines[i]);
  std::string text;
  for (const std::string& line : shown) text += "\n  " + line.substr(0, most_columns);
  return text;
}

/// One run of the compiler.
struct Built {
  std::string bytes;   ///< Of its output.
  std::string inputs;  ///< As `list_inputs` gives them.
};

/// Gives `text` to the command on its standard input.
Built build(const Words& command, const std::string& name, const std::string& text = "") {
  const TemporaryFolder folder;
  const std::string input = folder.path + "/in", output = folder.path + "/out",
                    rule = folder.path + "/out.d", log = folder.path + "/log";
  if (!File(open(input.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)).write_all(text))
    fail("cannot write ", input, ": ", system_error_text());
  const timespec started = next_tick();
  if (!run(command + Words{"-o", output, "-MD", "-MT", "out", "-MF", rule}, input, log))
    refuse(name, " does not compile:", first_errors(read_whole_file(log)));
  return {read_whole_file(output), list_inputs(prerequisites(read_whole_file(rule)), started)};
}

/// Changes with anything that could change what `command` makes, but for the files that it reads.
std::string key_of(const Words& command) {
  std::string key;
  for (const std::string& word : host_compiler())
    key += identity_of_file(find_program(word)) + '\n';
  for (const char* name : {"CPATH", "CPLUS_INCLUDE_PATH"}) key += environment(name) + '\n';
  for (const std::string& word : command) key += word + '\0';
  return key;
}

/// Other processes see all of the file or none of it.
bool publish(const std::string& path, std::string_view bytes) {
  std::string partial = path + ".XXXXXX.partial";
  const File file(mkostemps(partial.data(), std::strlen(".partial"), O_CLOEXEC));
  if (file && file.write_all(bytes) && rename(partial.c_str(), path.c_str()) == 0) return true;
  unlink(partial.c_str());
  return false;
}

/// <kiln/kiln.h>, parsed once. That is most of the time that a kernel's file takes to build.
struct PrecompiledHeader {
  Words flags;         ///< Empty if there is none.
  std::string inputs;  ///< GCC leaves these out of a file's dependencies.
};

PrecompiledHeader precompiled_header(const Words& compiler, bool may_make) {
  DiskCache& cache = DiskCache::of_process();
  const std::string key = "header\n" + key_of(compiler);
  const DiskCache::Turn turn = may_make ? cache.take_turn(key) : nullptr;
  // Its name follows from its inputs, so a build that is running never meets a newer one. Clang
  // refuses it even if one of them was only touched.
  const auto path_for = [&](const std::string& inputs, const char* suffix) {
    std::string name = key + inputs;
    for (const std::string& line : split(inputs, '\n'))
      name += identity_of_file(line.substr(line.find(' ') + 1));
    return cache.loose_file(name, suffix);
  };
  // The entry is the size of the file, a NUL, and its inputs.
  const std::string entry = cache.get(key).value_or("");
  std::string inputs = entry.substr(entry.find('\0') + 1);
  std::error_code absent;
  if (entry.empty() || !inputs_are_unchanged(inputs) ||
      concat(fs::file_size(path_for(inputs, ".h.gch"), absent)) != entry.c_str() ||
      !fs::exists(path_for(inputs, ".h"), absent)) {
    if (!may_make || path_for("", ".h").empty()) return {};
    const std::string source = header_folder() + "/kiln/kiln.h";
    const Built header = build(compiler + Words{"-x", "c++-header", source}, source);
    inputs = header.inputs;
    if (inputs.empty() || !publish(path_for(inputs, ".h"), "#include <kiln/kiln.h>\n") ||
        !publish(path_for(inputs, ".h.gch"), header.bytes))
      return {};
    cache.put(key, "<kiln/kiln.h>, precompiled", concat(header.bytes.size()) + '\0' + inputs);
  }
  return {{"-include", path_for(inputs, ".h")}, inputs};
}

/// Whether reading Kiln's header first leaves the meaning of `text` alone.
bool can_take_header_first(const std::string& text) {
  const size_t at = text.find("#include <kiln/kiln.h>");
  return at < std::min({text.find("#define"), text.find("#if"), text.find("#include \"")});
}

/// `source` names a file that holds `text`, or standard input.
std::string cached_library(const std::string& name, const std::string& source,
                           const std::string& text, const Words& flags) {
  // The code runs only while tracing, so it is not worth optimising. Hidden symbols keep two
  // versions of one file apart in one process.
  const Words compiler =
      host_compiler() +
      Words{"-std=c++20", "-O0", "-pipe", "-fPIC", "-fvisibility=hidden", "-Werror=return-type"} +
      flags + Words{"-I", header_folder()};
  // These may name libraries, which must follow the source.
  const Words extra = split(environment("KILN_CXXFLAGS"), ' ');
  const Words rest = Words{"-x", "c++", source, "-x", "none"} + extra + link_flags();
  const std::string input = source == "-" ? text : "";
  std::error_code ignored;
  const std::string key =
      concat("library\n", fs::current_path(ignored).string(), "\n", key_of(compiler + rest), input);

  DiskCache& cache = DiskCache::of_process();
  const DiskCache::Turn turn = cache.take_turn(key);
  const std::optional<std::string> entry = cache.get(key);
  if (const size_t end = entry ? entry->find('\0') : 0;
      entry && inputs_are_unchanged(entry->substr(0, end)))
    return entry->substr(end + 1);

  // Making the header takes longer than a build, so it waits until someone is seen to be editing.
  const PrecompiledHeader header = extra.empty() && can_take_header_first(text)
                                       ? precompiled_header(compiler, entry || source == "-")
                                       : PrecompiledHeader();
  Built library = build(compiler + header.flags + rest, name, input);
  if (!library.inputs.empty())
    cache.put(key, name, header.inputs + library.inputs + '\0' + library.bytes);
  return std::move(library.bytes);
}

}  // namespace

std::string library_folder() { return own_folder; }

// Headers and libraries lie alike in a build tree, an installation and a wheel.
std::string header_folder() {
  for (const char* up : {"..", "../.."}) {
    const fs::path headers = (own_folder / up / "include").lexically_normal();
    if (!identity_of_file(headers / "kiln/runtime/api.h").empty()) return headers;
  }
  fail("Kiln's headers are not installed beside ", own_folder.string());
}

std::string build_library(const std::string& source, const Words& flags) {
  const bool looks_like_option = source.starts_with('-') || source.starts_with('@');
  return cached_library(source, looks_like_option ? "./" + source : source, read_whole_file(source),
                        flags);
}

std::string build_library_from_text(const std::string& text) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  const size_t start = text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0;
  return cached_library(name_of_text, "-",
                        concat("#line 1 \"", name_of_text, "\"\n", text.substr(start)), {});
}

}  // namespace kiln::detail
