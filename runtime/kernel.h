#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/runtime/argument.h"
#include "kiln/runtime/device.h"

namespace kiln {

namespace detail {

struct Variant;

/// What to compile for. `arguments` holds one argument for each parameter, then the outputs that
/// the caller passed; a missing output is taken to be row-major and aligned.
struct Request {
  std::string_view target;
  std::span<const Argument> arguments;
  bool checked = false;  ///< Look for tracing mistakes that take longer to find.
};

/// Makes a kernel's variants on demand. The compiler provides it; a bundle's kernel has none.
class KILN_API VariantSource {
 public:
  virtual ~VariantSource() = default;
  virtual std::shared_ptr<const Variant> compile(const Request& request) const = 0;
  /// The traced program, as text that `kiln-opt` parses.
  virtual std::string ir(const Request& request) const = 0;
};

}  // namespace detail

/// An argument passed by name: `kernel(stream, x, weight, y, Named{"eps", 1e-6})`.
struct Named {
  std::string_view name;
  Argument value;
};

/// A callable kernel, from `jit`, the library or a bundle. Copies share their compiled variants.
class KILN_API Kernel {
 public:
  Kernel(std::string name, std::vector<Parameter> parameters,
         std::shared_ptr<const detail::VariantSource> source);

  const std::string& name() const;
  std::span<const Parameter> parameters() const;

  /// Launches on `stream`. Pass the parameters that have no default, then the outputs, and any
  /// others as `Named`.
  template <class... Arguments>
  void operator()(Stream stream, const Arguments&... arguments) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kiln
