#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/internal/files.h"

namespace kiln::detail {

struct Variant;

/// Compiled code on disk, shared by one user's processes. An entry is one checksummed file that is
/// renamed into place, so readers take no lock. Trouble with the disk is never an
/// error: a bad entry is a miss, and a directory that cannot be written costs one warning.
class KILN_API DiskCache {
 public:
  struct Options {
    std::string directory;  ///< Empty: keep nothing.
    uint64_t limit_bytes = uint64_t{1} << 30;
    std::function<void(const std::string&)> warn;  ///< Null: to standard error.
  };

  struct Entry {
    std::string file, label;
    uint64_t bytes = 0;
    int64_t used_at = 0;  ///< Nanoseconds since 1970.
  };

  explicit DiskCache(Options options);
  /// The cache that KILN_CACHE_DIR and KILN_CACHE_BYTES describe.
  static DiskCache& of_process();

  /// Where the entries are: a folder of `Options::directory` that only this user can enter.
  const std::string& path() const { return path_; }

  std::optional<std::string> get(std::string_view key);
  /// `label` is what `entries` shows.
  void put(std::string_view key, std::string_view label, std::string_view value);
  /// The caller's turn at making an entry, until it is destroyed. Other threads and processes that
  /// ask for the key wait meanwhile, but not for ever, since a process may be stopped.
  using Turn = std::shared_ptr<void>;
  Turn take_turn(std::string_view key);
  /// Of the threads and processes that want one key at once, only the first calls `make`.
  std::string get_or_make(std::string_view key, std::string_view label,
                          const std::function<std::string()>& make);
  std::shared_ptr<const Variant> variant(std::string_view key, std::string_view label,
                                         const std::function<Variant()>& compile);

  /// The path of a file that other programs read and write, which is evicted like an entry. Empty
  /// if the cache is off. `suffix` is ".h" or ".h.gch", for a precompiled header.
  std::string loose_file(std::string_view key, std::string_view suffix);

  /// The most recently used first.
  std::vector<Entry> entries();
  /// Removes what Kiln wrote and nothing else. Returns how many entries there were.
  size_t clear();

 private:
  File open_folder(bool create);
  void evict(const File& folder) const;
  void warn_once(const std::string& cause);

  Options options_;
  std::string path_;
  std::atomic<bool> warned_ = false;
};

}  // namespace kiln::detail
