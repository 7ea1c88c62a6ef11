#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime/internal/clusters.h"
#include "runtime/internal/winners.h"

namespace kiln::detail {

/// Where a call is to run.
struct Place {
  Place(std::string_view name) : target(name) {}
  Place(const Device& on) : target(on.target()), checked(on.is_simulator()), device(&on) {}
  /// For a launch, unlike a query, the device must take the variant's clusters.
  static Place for_launch(Device& on) {
    Place place(on);
    place.launches_on = &on;
    return place;
  }
  Request request_for(const BoundCall& call) const;

  std::string_view target;
  bool checked = false, timed = false;
  int max_cluster = 0;  ///< As in `Request`.
  const Device* device = nullptr;
  Device* launches_on = nullptr;
};

/// What the copies of a `Kernel` share: its variants, and the means to make more.
class VariantTable {
 public:
  /// `source` is null for a bundle's kernel.
  VariantTable(Interface interface, std::shared_ptr<const VariantSource> source,
               std::span<const std::shared_ptr<const Variant>> variants);

  const Interface& interface() const { return interface_; }
  const VariantSource* source() const { return source_.get(); }
  std::vector<std::shared_ptr<const Variant>> variants() const;
  /// Shared with no other table, and new after `retire_variants`.
  uint64_t edition() const { return edition_.load(std::memory_order_acquire); }

  /// The variant for `call`, compiled if need be. The call has passed its checks, and `values`
  /// holds the first stage.
  const Executable& select(const Place& place, const BoundCall& call, Values& values);
  /// Null if it has none yet.
  const Executable* find(const Place& place, const BoundCall& call, Values& values) const;
  /// Compiles one, without waiting to see whether another thread's would serve.
  void add_variant(const Place& place, const BoundCall& call);
  /// Refuses a call that a bundle has no variant for.
  [[noreturn]] void explain_miss(const Place& place, const BoundCall& call) const;
  /// For a bundle: the winners for calls like this one, and then the untuned code for every size.
  std::vector<std::shared_ptr<const Variant>> compile_all(std::string_view target,
                                                          const BoundCall& call) const;
  /// For a bundle: what cards that refuse clusters of `widest` run instead, for this call's size or
  /// for all sizes.
  std::vector<std::shared_ptr<const Variant>> compile_narrower(std::string_view target,
                                                               const BoundCall& call, int widest,
                                                               bool all_sizes) const;
  /// The winner's or the untuned one, which it does not keep.
  Fitted make_variant(const Place& place, const BoundCall& call, bool checks_call = true) const;
  std::string ir(const Place& place, const BoundCall& call) const;

  std::shared_ptr<VariantTable> with(const Configuration& configuration) const;
  /// With this one's configuration, but no variants and no winners.
  std::shared_ptr<VariantTable> untuned() const { return with(fixed_.value_or(Configuration())); }
  /// Compiles as this one does, but for a bundle. `fixed_lengths` is as in `Request`.
  std::shared_ptr<VariantTable> for_export(
      std::optional<std::vector<int64_t>> fixed_lengths = {}) const;
  /// Makes later calls look for stored winners again.
  void retire_variants();

 private:
  struct Compilation {
    std::string_view target;
    std::span<const ArgumentKey> keys;
    std::thread::id thread;
  };

  static uint64_t new_edition();
  const Executable& keep(Fitted compiled, const Place& place, const BoundCall& call,
                         Values& values);
  const Executable& compile(const Place& place, const BoundCall& call, Values& values);
  std::vector<Winner> winners(const Place& place, const BoundCall& call) const;
  /// With no variant if the kernel has changed, so that the winner no longer compiles.
  Fitted compile_winner(const Winner& winner, const Request& request, Device* device) const;

  Interface interface_;
  std::shared_ptr<const VariantSource> source_;
  std::optional<Configuration> fixed_;  // If set, winners are not looked for.
  GrowingList<Executable> executables_;
  std::atomic<uint64_t> edition_ = new_edition();

  std::mutex mutex_;
  std::condition_variable finished_;
  std::list<Compilation> running_;
};

}  // namespace kiln::detail
