#include "runtime/internal/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "runtime/internal/text.h"
#include "runtime/internal/wire.h"

// An entry's file is named for its key's digest. Its payload is that digest, the label, a newline
// and the value.
namespace kiln::detail {
namespace {

constexpr std::string_view magic = "KILNCACH";
constexpr std::string_view entry_suffix = ".entry", partial_suffix = ".partial";
constexpr std::string_view suffixes[] = {entry_suffix, partial_suffix, ".h", ".h.gch"};
constexpr auto longest_wait = std::chrono::seconds(60);
constexpr size_t digest_size = 32, max_label = 200;
constexpr int read_flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

void print_warning(const std::string& text) {
  std::fprintf(stderr, "kiln: warning: %s\n", text.c_str());
}

DiskCache::Options options_from_environment() {
  DiskCache::Options options{.directory = cache_directory()};
  if (const std::string text = environment("KILN_CACHE_BYTES"); !text.empty()) {
    uint64_t limit = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), limit);
    if (error == std::errc() && end == text.data() + text.size()) {
      options.limit_bytes = limit;
    } else {
      print_warning("KILN_CACHE_BYTES is not a number of bytes, and is ignored");
    }
  }
  if (options.limit_bytes == 0) options.directory.clear();
  return options;
}

/// Whole entries, partial ones and loose files, the most recently used first.
std::vector<DiskCache::Entry> scan(const File& folder) {
  std::vector<DiskCache::Entry> found;
  File own(openat(folder.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(fdopendir(own.get()), closedir);
  if (listing == nullptr) return found;
  own.release();
  while (const dirent* item = readdir(listing.get())) {
    const std::string_view name = item->d_name;
    struct stat status{};
    if (name.find_first_not_of("0123456789abcdef") != digest_size ||
        std::ranges::none_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); }) ||
        fstatat(folder.get(), item->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
      continue;
    }
    found.push_back({.file = item->d_name,
                     .bytes = static_cast<uint64_t>(status.st_size),
                     .used_at = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec});
  }
  std::ranges::sort(found, std::greater(), &DiskCache::Entry::used_at);
  return found;
}

std::string printable(std::string_view label) {
  std::string text(label.substr(0, max_label));
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 127; }, '?');
  return text;
}

}  // namespace

DiskCache::DiskCache(Options options) : options_(std::move(options)) {
  if (!options_.directory.empty()) {
    path_ = concat(options_.directory, "/v", format_version, "-", geteuid());
  }
}

DiskCache& DiskCache::of_process() {
  static DiskCache& cache = *new DiskCache(options_from_environment());
  return cache;
}

void DiskCache::warn_once(const std::string& cause) {
  if (warned_.exchange(true)) return;
  const std::string text = concat("compiled kernels are not kept in ", path_, ": ", cause);
  options_.warn ? options_.warn(text) : print_warning(text);
}

// Opened for each use, and everything is then done relative to the descriptor: the folder may be
// deleted while a process runs, and must not be swapped between the check and the use.
File DiskCache::open_folder(bool create) {
  if (path_.empty()) return File();
  constexpr int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
  File folder(open(path_.c_str(), flags));
  if (!folder && create && make_directories(path_)) folder = File(open(path_.c_str(), flags));
  if (!folder) {
    if (create) warn_once(system_error_text());
    return folder;
  }
  struct stat status{};
  if (fstat(folder.get(), &status) != 0 || status.st_uid != geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    warn_once("another user could write to it");
    return File();
  }
  return folder;
}

std::optional<std::string> DiskCache::get(std::string_view key) {
  const File folder = open_folder(false);
  if (!folder) return std::nullopt;
  const std::string name = digest(key);
  const File file(openat(folder.get(), concat(name, entry_suffix).c_str(), read_flags));
  if (!file) return std::nullopt;
  try {
    const std::string bytes = file.read_all();
    const std::string_view payload = unseal(magic, bytes).payload;
    const size_t newline = payload.find('\n');
    if (!payload.starts_with(name) || newline == std::string_view::npos) return std::nullopt;
    futimens(file.get(), nullptr);
    return std::string(payload.substr(newline + 1));
  } catch (const Error&) {
    return std::nullopt;
  }
}

void DiskCache::put(std::string_view key, std::string_view label, std::string_view value) {
  const File folder = open_folder(true);
  if (!folder) return;
  const std::string name = digest(key);
  const std::string bytes = seal(magic, concat(name, printable(label), "\n", value));
  // Process numbers repeat across the hosts that share a network file system.
  std::random_device random;
  const std::string partial = concat(name, ".", random(), "-", random(), partial_suffix);
  File file(openat(folder.get(), partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file || !file.write_all(bytes) || close(file.release()) != 0 ||
      renameat(folder.get(), partial.c_str(), folder.get(), concat(name, entry_suffix).c_str()) !=
          0) {
    // A file that has gone was cleared away by another process, which is no fault.
    if (errno != ENOENT && errno != ESTALE) warn_once(system_error_text());
    unlinkat(folder.get(), partial.c_str(), 0);
    return;
  }
  // Listing a large cache costs as much as compiling, so it is done about once for each 1/64 of
  // the limit that is written, by whichever process draws the lot.
  if (std::uniform_int_distribution<uint64_t>(0, options_.limit_bytes / 64)(random) <=
      bytes.size()) {
    evict(folder);
  }
}

void DiskCache::evict(const File& folder) const {
  using namespace std::chrono;
  const int64_t abandoned = nanoseconds(system_clock::now().time_since_epoch() - hours(1)).count();
  uint64_t total = 0;
  for (const Entry& entry : scan(folder)) {
    const bool partial = entry.file.ends_with(partial_suffix);
    if (!partial) total += entry.bytes;
    if (partial ? entry.used_at < abandoned : total > options_.limit_bytes) {
      unlinkat(folder.get(), entry.file.c_str(), 0);
    }
  }
}

// The system releases the lock of a process that dies. If its file cannot be made or locked, the
// work is merely done twice.
DiskCache::Turn DiskCache::take_turn(std::string_view key) {
  const auto folder = std::make_shared<File>(open_folder(true));
  const std::string name = concat(digest(key), partial_suffix);
  const auto file = std::make_shared<File>(
      openat(folder->get(), name.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  const auto deadline = std::chrono::steady_clock::now() + longest_wait;
  while (flock(file->get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return {nullptr, [folder, file, name](void*) {
            unlinkat(folder->get(), name.c_str(), 0);
            flock(file->get(), LOCK_UN);  // Closing is not enough, if the process has forked.
          }};
}

std::string DiskCache::loose_file(std::string_view key, std::string_view suffix) {
  const File folder = open_folder(true);
  if (!folder) return "";
  const std::string name = concat(digest(key), suffix);
  utimensat(folder.get(), name.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
  return concat(path_, "/", name);
}

std::string DiskCache::get_or_make(std::string_view key, std::string_view label,
                                   const std::function<std::string()>& make) {
  if (std::optional<std::string> value = get(key)) return std::move(*value);
  const Turn turn = take_turn(key);
  if (std::optional<std::string> value = get(key)) return std::move(*value);
  std::string value = make();
  put(key, label, value);
  return value;
}

std::shared_ptr<const Variant> DiskCache::variant(std::string_view key, std::string_view label,
                                                  const std::function<Variant()>& compile) {
  return std::make_shared<const Variant>(
      parse_variant(get_or_make(key, label, [&] { return serialize(compile()); })));
}

std::vector<DiskCache::Entry> DiskCache::entries() {
  const File folder = open_folder(false);
  if (!folder) return {};
  std::vector<Entry> found = scan(folder);
  std::erase_if(found, [](const Entry& entry) { return !entry.file.ends_with(entry_suffix); });
  for (Entry& entry : found) {
    const File file(openat(folder.get(), entry.file.c_str(), read_flags));
    std::string head(max_label + 1, '\0');
    const bool read = pread(file.get(), head.data(), head.size(), envelope_bytes + digest_size) > 0;
    const size_t newline = head.find('\n');
    entry.label =
        read && newline != std::string::npos ? printable(head.substr(0, newline)) : "(damaged)";
  }
  return found;
}

size_t DiskCache::clear() {
  const File folder = open_folder(false);
  if (!folder) return 0;
  size_t count = 0;
  for (const Entry& entry : scan(folder)) {
    if (unlinkat(folder.get(), entry.file.c_str(), 0) != 0 && errno != ENOENT) {
      fail("cannot remove ", path_, "/", entry.file, ": ", system_error_text());
    }
    count += entry.file.ends_with(entry_suffix) ? 1 : 0;
  }
  return count;
}

}  // namespace kiln::detail
