#include "runtime/internal/disk_cache.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "tests/runtime/check.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;
using detail::DiskCache;

struct Fixture {
  DiskCache open(uint64_t limit = 1 << 30) {
    return DiskCache(
        {root.path + "/a/cache", limit, [&](const auto& w) { warnings.push_back(w); }});
  }

  TemporaryDirectory root;
  std::vector<std::string> warnings;
};

TEST_CASE_METHOD(Fixture, "a variant comes back from the disk whole, and privately") {
  const auto variant = total_kernel().variant("sm_80", call_with(view_at(0, f32, {8})));
  open().variant("key", "total\nsm_80", [&] { return *variant; });
  DiskCache cache = open();
  const auto found = cache.variant("key", "", []() -> detail::Variant { throw Error("compiled"); });
  CHECK(found->ptx == variant->ptx);
  CHECK(found->plan.launches.at(1).entry == "scale");
  CHECK_FALSE(cache.get("other key"));
  REQUIRE(cache.entries().size() == 1);
  CHECK(cache.entries()[0].label == "total?sm_80");
  CHECK(fs::status(cache.path()).permissions() == fs::perms::owner_all);

  std::ofstream(cache.path() + "/notes.entry") << "not Kiln's";
  CHECK(cache.clear() == 1);
  CHECK_FALSE(cache.get("key"));
  CHECK(fs::exists(cache.path() + "/notes.entry"));
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(Fixture, "a damaged or misplaced entry is made again") {
  DiskCache cache = open();
  cache.put("a", "", std::string(1000, 'a'));
  const fs::path file = fs::path(cache.path()) / cache.entries().at(0).file;
  SECTION("truncated") { fs::resize_file(file, 500); }
  SECTION("empty") { fs::resize_file(file, 0); }
  SECTION("changed") { std::fstream(file).seekp(500) << 'b'; }
  SECTION("a pipe") {
    fs::remove(file);
    REQUIRE(mkfifo(file.c_str(), 0600) == 0);
  }
  SECTION("another key's") {
    cache.clear();
    cache.put("b", "", "b");
    fs::rename(fs::path(cache.path()) / cache.entries().at(0).file, file);
  }
  CHECK(cache.get_or_make("a", "", [] { return "again"; }) == "again");
  CHECK(cache.get("a") == "again");
}

TEST_CASE_METHOD(Fixture, "past its limit the cache drops what was used longest ago") {
  DiskCache cache = open(3500);
  for (const char* key : {"a", "b", "c"}) {
    cache.put(key, key, std::string(1000, 'x'));
    for (const fs::path& file : fs::directory_iterator(cache.path())) {
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::minutes(1));
    }
  }
  const fs::path abandoned = fs::path(cache.path()) / (std::string(32, '0') + ".1-2.partial");
  std::ofstream(abandoned) << "half";
  fs::last_write_time(abandoned, fs::last_write_time(abandoned) - std::chrono::hours(2));
  CHECK(cache.get("a"));
  cache.put("d", "d", std::string(1000, 'x'));
  CHECK((cache.get("a") && !cache.get("b") && cache.get("c") && cache.get("d")));
  CHECK_FALSE(fs::exists(abandoned));
}

TEST_CASE_METHOD(Fixture, "a directory that cannot be used costs one warning") {
  DiskCache cache = open();
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  SECTION("it cannot be made") { std::ofstream(root.path + "/a") << "a file"; }
  SECTION("others can write to it") {
    cache.put("a", "", "planted");
    fs::permissions(cache.path(), fs::perms::all);
  }
  SECTION("it is full") {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit full{10, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &full);
  }
  std::string made;
  for (const char* key : {"a", "b"}) made += cache.get_or_make(key, "", [&] { return key; });
  setrlimit(RLIMIT_FSIZE, &before);
  CHECK(made == "ab");
  CHECK(warnings.size() == 1);
  CHECK(cache.entries().empty());
}

TEST_CASE_METHOD(Fixture, "of the processes that want an entry, one makes it") {
  DiskCache cache = open();
  DiskCache::Turn turn = cache.take_turn("a");
  std::vector<pid_t> children;
  for (int child = 0; child < 4; ++child) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    _exit(cache.get_or_make("a", "", [] { return "a child's"; }) == "the first" ? 0 : 1);
  }
  cache.put("b", "", std::string(20'000'000, 'x'));  // Work that the children could overtake.
  cache.put("a", "", "the first");
  turn.reset();
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
}

TEST_CASE_METHOD(Fixture, "32 processes fill one cache, and half are killed while writing") {
  constexpr int keys = 8;
  constexpr size_t size = 100'000;
  // Each writer has its own letter, so that a mixture of two writers would show.
  const auto is_whole = [](const std::string& value, int key) {
    return value.size() == size + key && value.find_first_not_of(value[0]) == std::string::npos;
  };
  std::vector<pid_t> children;
  for (int child = 0; child < 32; ++child) {
    children.push_back(fork());
    REQUIRE(children.back() >= 0);
    if (children.back() != 0) continue;
    alarm(60);
    DiskCache cache = open(5 * size);  // Eviction races with the writers too.
    bool right = true;
    for (int round = 0; round < 3 * keys || child % 2 == 1; ++round) {
      const int key = (round + child) % keys;
      const auto make = [&] { return std::string(size + key, static_cast<char>('A' + child)); };
      cache.put(std::to_string(key), "", make());
      right &= is_whole(cache.get_or_make(std::to_string(key), "", make), key);
    }
    _exit(right && warnings.empty() ? 0 : 1);
  }
  for (int child = 0; child < 32; ++child) {
    // The even ones end by themselves, while the odd ones are still writing.
    if (child % 2 == 1) kill(children[child], SIGKILL);
    int status = -1;
    waitpid(children[child], &status, 0);
    CHECK(status == (child % 2 == 0 ? 0 : SIGKILL));
  }
  DiskCache cache = open();
  int present = 0;
  for (int key = 0; key < keys; ++key) {
    const auto value = cache.get(std::to_string(key));
    present += value.has_value();
    CHECK((!value || is_whole(*value, key)));
  }
  CHECK(present > 0);
  CHECK(present == std::ssize(cache.entries()));
}

}  // namespace
}  // namespace kiln::test
