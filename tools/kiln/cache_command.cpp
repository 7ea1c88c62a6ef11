#include <fmt/format.h>

#include <iostream>

#include "runtime/error.h"
#include "runtime/internal/disk_cache.h"
#include "tools/kiln/commands.h"

namespace kiln::cli {
namespace {

int cache(const CommandLine& line) {
  const std::string action = line.words().size() == 1 ? line.words()[0] : "";
  if (action != "list" && action != "clear") throw Error("cache takes one word: list or clear");
  detail::DiskCache& disk = detail::DiskCache::of_process();
  const std::string place = disk.path().empty() ? "the cache, which is off" : disk.path();
  if (action == "clear") {
    std::cout << fmt::format("removed {} entries from {}\n", disk.clear(), place);
    return 0;
  }
  const std::vector<detail::DiskCache::Entry> entries = disk.entries();
  uint64_t bytes = 0;
  for (const detail::DiskCache::Entry& entry : entries) {
    std::cout << fmt::format("{:.12}  {:>9}  {}\n", entry.file, entry.bytes, entry.label);
    bytes += entry.bytes;
  }
  std::cerr << fmt::format("{} entries, {} bytes, in {}\n", entries.size(), bytes, place);
  return 0;
}

}  // namespace

Command cache_command() {
  return {"cache",
          "list|clear",
          "List or remove the compiled kernels on disk.\n"
          "The list gives each entry's key, bytes and label, the most recently used first.\n"
          "KILN_CACHE_DIR moves the cache, and KILN_CACHE_BYTES limits it (1 GiB; 0 turns it off).",
          {},
          cache};
}

}  // namespace kiln::cli
