#include "runtime/internal/host_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <optional>
#include <span>

#include "runtime/internal/disk_cache.h"
#include "runtime/internal/text.h"
#include "runtime/internal/wire.h"

namespace kiln::detail {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

/// Empty if the file does not exist.
std::string identity_of_file(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return concat(path, " ", status.st_size, " ", status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec);
}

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

std::string path_of_library(const void* address) {
  Dl_info info{};
  if (dladdr(address, &info) == 0) fail("cannot find where Kiln's libraries are");
  return info.dli_fname;
}

// Found at start-up: the path may be relative to a working directory that changes later.
const fs::path library_folder = [] {
  std::error_code ignored;
  return fs::canonical(path_of_library(&library_folder), ignored).parent_path();
}();

/// Headers and libraries lie alike in a build tree, an installation and a wheel.
Words kiln_flags() {
  Words flags;
  for (const char* up : {"..", "../.."}) {
    const fs::path headers = (library_folder / up / "include").lexically_normal();
    if (flags.empty() && !identity_of_file(headers / "kiln/runtime/api.h").empty()) {
      flags = {"-I",       headers,       "-Wl,--as-needed,-z,defs", "-Xlinker", "-rpath",
               "-Xlinker", library_folder};
    }
  }
  if (flags.empty()) fail("Kiln's headers are not installed beside ", library_folder.string());
  for (const char* name : {"libkiln-kernels.so", "libkiln.so", "libkiln-runtime.so"}) {
    if (!identity_of_file(library_folder / name).empty()) flags.push_back(library_folder / name);
  }
  return flags;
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
bool run(Words command, const std::string& log) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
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
  // What comes before the first error says where it was reached from.
  first = first == lines.size() ? 0 : first - std::min<size_t>(first, 4);
  std::string text;
  for (size_t i = first; i < std::min(lines.size(), first + most_lines); ++i) {
    text += "\n  " + lines[i].substr(0, most_columns);
  }
  return text;
}

}  // namespace

std::string build_library(const std::string& source, const Words& flags) {
  Words command = host_compiler();
  std::error_code ignored;
  std::string key = concat("library\n", fs::current_path(ignored).string());
  for (const std::string& word : command) key += "\n" + identity_of_file(find_program(word));
  for (const char* name : {"CPATH", "CPLUS_INCLUDE_PATH"}) key += "\n" + environment(name);
  // The code runs only while tracing, so it is not worth optimising. Hidden symbols keep two
  // versions of one file apart in one process.
  command.insert(
      command.end(),
      {"-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-Werror=return-type",
       source.starts_with('-') || source.starts_with('@') ? "./" + source : source});
  for (const Words& more : {flags, split(environment("KILN_CXXFLAGS"), ' '), kiln_flags()}) {
    command.insert(command.end(), more.begin(), more.end());
  }
  for (const std::string& word : command) key += '\0' + word;

  DiskCache& cache = DiskCache::of_process();
  if (const std::optional<std::string> entry = cache.get(key)) {
    const size_t end = entry->find('\0');
    if (inputs_are_unchanged(entry->substr(0, end))) return entry->substr(end + 1);
  }

  const TemporaryFolder folder;
  const std::string output = folder.path + "/out.so", rule = folder.path + "/out.d";
  command.insert(command.end(), {"-o", output, "-MD", "-MT", "out", "-MF", rule});
  const timespec started = next_tick();
  if (!run(command, folder.path + "/log")) {
    refuse(source, " does not compile:", first_errors(read_whole_file(folder.path + "/log")));
  }
  std::string library = read_whole_file(output);
  const std::string inputs = list_inputs(prerequisites(read_whole_file(rule)), started);
  if (!inputs.empty()) cache.put(key, source, inputs + '\0' + library);
  return library;
}

void* open_library(std::string_view bytes, const std::string& name) {
  // From memory, so that neither eviction nor a noexec mount matters. The descriptor stays open:
  // the loader knows libraries by path, and must never see this one again.
  File file(memfd_create("kiln-library", MFD_CLOEXEC));
  if (!file || !file.write_all(bytes)) fail("cannot load ", name, ": ", system_error_text());
  void* handle = dlopen(concat("/proc/self/fd/", file.release()).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) refuse("cannot load ", name, ": ", dlerror());
  return handle;
}

std::string identity_of_library(const void* address) {
  struct Search {
    uintptr_t address;
    std::string build_id;
  } search{reinterpret_cast<uintptr_t>(address)};
  const auto visit = [](dl_phdr_info* library, size_t, void* context) {
    Search& found = *static_cast<Search*>(context);
    const std::span segments(library->dlpi_phdr, library->dlpi_phnum);
    const auto holds = [&](const ElfW(Phdr) & segment) {
      return found.address - (library->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
    };
    if (std::ranges::none_of(segments, holds)) return 0;
    for (const ElfW(Phdr) & segment : segments) {
      if (segment.p_type != PT_NOTE) continue;
      const std::string_view notes(
          reinterpret_cast<const char*>(library->dlpi_addr + segment.p_vaddr), segment.p_memsz);
      constexpr std::string_view build_id_note("\3\0\0\0GNU\0", 8);
      if (notes.find(build_id_note) != std::string_view::npos) found.build_id = digest(notes);
    }
    return 1;
  };
  dl_iterate_phdr(visit, &search);
  return search.build_id.empty() ? identity_of_file(path_of_library(address)) : search.build_id;
}

}  // namespace kiln::detail
