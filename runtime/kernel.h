#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "argument.h"
#include "device.h"

namespace kiln {

namespace detail {

struct Variant;
class VariantTable;

/// What to compile for. `arguments` holds one argument for each parameter, then the outputs that
/// the caller passed. An output that is missing, or has the wrong dtype or rank, is taken to be
/// row-major and aligned; the runtime reports the mistake. Each number has its parameter's kind.
struct Request {
  std::string_view target;
  std::span<const Argument> arguments;
  bool checked = false;   ///< Look for tracing mistakes that take longer to find.
  bool timed = false;     ///< Put a timer around each wait.
  int max_cluster = 0;    ///< If not 0, the device takes fewer blocks in a cluster than its target.
  int sms = 0;            ///< If not 0, those of the card that is to run it.
  bool portable = false;  ///< Name source files without this machine's folders.
  /// If set, rows may have any length and pitch, but for those whose length is in the list.
  const std::vector<int64_t>* fixed_lengths = nullptr;
  /// Refuse arguments that break a `require` at once, and compile nothing for them.
  bool checks_call = false;
  bool every_size = false;  ///< All branches are compiled, but for those of `choose_or`.
};

/// Makes a kernel's variants on demand. The compiler provides it; a bundle's kernel has none.
class KILN_API VariantSource {
 public:
  virtual ~VariantSource() = default;
  virtual std::shared_ptr<const Variant> compile(const Request& request) const = 0;
  /// The traced program, as text that `kiln-opt` parses.
  virtual std::string ir(const Request& request) const = 0;
  /// One variant for each way through the kernel's `choose`s.
  virtual std::vector<std::shared_ptr<const Variant>> compile_all(const Request& request) const {
    return {compile(request)};
  }
};

}  // namespace detail

/// An argument passed by name: `kernel(stream, x, weight, y, Named{"eps", 1e-6})`.
struct Named {
  std::string_view name;
  Argument value;
};

/// The caller's scratch memory for one call: `Kernel::workspace_bytes` of it, aligned to 256.
struct WorkspaceView {
  void* data = nullptr;
  size_t bytes = 0;
};

/// The arguments of one call. It owns nothing.
struct Call {
  /// The parameters that have no default and are not in `named`, then the outputs.
  std::span<const Argument> positional;
  std::span<const Named> named;
  WorkspaceView workspace;  ///< If null, workspace is allocated on the stream.
};

/// The work that a kernel declares for a call.
struct Work {
  std::optional<int64_t> flops, bytes;
};

/// A value for one of a kernel's `tunable`s.
struct Choice {
  std::string name;
  int64_t value = 0;
};
using Configuration = std::vector<Choice>;

/// Such as "tile=128 stages=4".
KILN_API std::string describe(const Configuration& configuration);

namespace detail {

template <class... Arguments>
class CallStorage {
 public:
  explicit CallStorage(const Arguments&... arguments) {
    [[maybe_unused]] size_t positional = 0, named = 0;
    (add(arguments, positional, named), ...);
  }
  operator Call() const { return {positional_, named_, workspace_}; }

 private:
  template <class T>
  static constexpr size_t count = (size_t{std::same_as<Arguments, T>} + ... + 0);

  template <class T>
  void add(const T& argument, size_t& positional, size_t& named) {
    if constexpr (std::same_as<T, Named>) {
      named_[named++] = argument;
    } else if constexpr (std::same_as<T, WorkspaceView>) {
      workspace_ = argument;
    } else {
      positional_[positional++] = argument;
    }
  }

  std::array<Argument, sizeof...(Arguments) - count<Named> - count<WorkspaceView>> positional_;
  std::array<Named, count<Named>> named_;
  WorkspaceView workspace_;
};

}  // namespace detail

/// Spells a `Call` in place: `kernel.outputs(device, call_with(x, Named{"axis", 0}))`.
template <class... Arguments>
detail::CallStorage<Arguments...> call_with(const Arguments&... arguments) {
  return detail::CallStorage<Arguments...>(arguments...);
}

/// A callable kernel, from `jit`, the library or a bundle. Copies share their compiled variants.
/// Every member may be called from several threads at once.
class KILN_API Kernel {
 public:
  Kernel(std::string name, std::vector<Parameter> parameters,
         std::shared_ptr<const detail::VariantSource> source);
  /// A kernel that compiles nothing: a call takes the first variant whose assumptions hold.
  Kernel(std::string name, std::vector<Parameter> parameters,
         std::span<const std::shared_ptr<const detail::Variant>> variants);

  const std::string& name() const;
  std::span<const Parameter> parameters() const;
  /// The same kernel with these values for its `tunable`s, and the untuned ones for the rest.
  Kernel with(const Configuration& configuration) const;

  /// Launches on `stream`. Pass the parameters that have no default, then the outputs, and any
  /// others as `Named`. A `WorkspaceView` may stand anywhere.
  template <class... Arguments>
  void operator()(Stream stream, const Arguments&... arguments) const {
    launch(stream, call_with(arguments...));
  }
  /// Once its variant is loaded, a launch on a GPU takes no lock and allocates no host memory.
  void launch(Stream stream, const Call& call) const;

  // Queries. They read no tensor's memory, so addresses may be null, and outputs may be left out:
  // those are taken to be row-major and aligned. Each compiles the variant if there is none yet.

  /// The outputs' dtypes and shapes, as row-major views with no address.
  std::vector<TensorView> outputs(const Device& device, const Call& call) const;
  std::vector<TensorView> outputs(std::string_view target, const Call& call) const;
  size_t workspace_bytes(Device& device, const Call& call) const;
  Work work(const Device& device, const Call& call) const;
  /// Compiles and loads, so that the call itself does neither.
  void prepare(Device& device, const Call& call) const;

  // For tools; `detail::Variant` is in plan.h.

  std::shared_ptr<const detail::Variant> variant(std::string_view target, const Call& call) const;
  /// What a bundle needs to serve calls like this one at any size.
  std::vector<std::shared_ptr<const detail::Variant>> all_variants(std::string_view target,
                                                                   const Call& call) const;
  /// Those of its bundle, or those compiled so far.
  std::vector<std::shared_ptr<const detail::Variant>> known_variants() const;
  std::string ir(std::string_view target, const Call& call) const;
  detail::VariantTable& table() const { return *table_; }

 private:
  friend class BundleWriter;
  explicit Kernel(std::shared_ptr<detail::VariantTable> table) : table_(std::move(table)) {}

  std::shared_ptr<detail::VariantTable> table_;
};

}  // namespace kiln
