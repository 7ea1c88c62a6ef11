#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "kiln/runtime/internal/executable.h"

namespace kiln::detail {

/// What the copies of a `Kernel` share: its variants, and the means to make more.
class VariantTable {
 public:
  /// `source` is null for a bundle's kernel.
  VariantTable(Interface interface, std::shared_ptr<const VariantSource> source,
               std::span<const std::shared_ptr<const Variant>> variants);

  const Interface& interface() const { return interface_; }
  const VariantSource* source() const { return source_.get(); }
  std::vector<std::shared_ptr<const Variant>> variants() const;

  /// The variant for `call`, compiled if need be. The call has passed its checks, and `values`
  /// holds the first stage.
  const Executable& select(std::string_view target, bool checked, const BoundCall& call,
                           Values& values);

 private:
  struct Compilation {
    std::string_view target;
    std::span<const ArgumentKey> keys;
    std::thread::id thread;
  };

  const Executable* find(std::string_view target, bool checked, const BoundCall& call,
                         Values& values) const;
  const Executable& compile(std::string_view target, bool checked, const BoundCall& call,
                            Values& values);
  [[noreturn]] void explain_miss(std::string_view target, const BoundCall& call) const;

  Interface interface_;
  std::shared_ptr<const VariantSource> source_;
  GrowingList<Executable> executables_;

  std::mutex mutex_;
  std::condition_variable finished_;
  std::list<Compilation> running_;
};

}  // namespace kiln::detail
