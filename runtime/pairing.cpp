#include "runtime/pairing.h"

#include <algorithm>
#include <charconv>

#include "runtime/internal/text.h"

namespace kiln {

namespace {

bool is_want(const Parameter& parameter) {
  return parameter.kind == Parameter::Kind::flag && parameter.has_default &&
         parameter.name.starts_with(Pairing::want_prefix);
}

/// The number in a name such as "grad2".
std::optional<int> numbered(std::string_view name, std::string_view stem) {
  if (!name.starts_with(stem)) return std::nullopt;
  uint8_t number = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + stem.size(), end, number);
  return stop == end && error == std::errc() ? std::optional<int>(number) : std::nullopt;
}

}  // namespace

Pairing::Pairing(const Kernel& forward, const Kernel& backward) {
  using enum Source::Kind;
  const std::span<const Parameter> given = forward.parameters();
  const auto index_of = [&](std::string_view name) {
    const auto found = std::ranges::find(given, name, &Parameter::name);
    return found == given.end() ? -1 : static_cast<int>(found - given.begin());
  };
  if (index_of("grad") >= 0)
    detail::refuse(forward.name(), " has a backward kernel, so it cannot have a parameter 'grad'");
  int outputs = 0;
  for (const Parameter& parameter : backward.parameters()) {
    const std::string& name = parameter.name;
    if (const int same = index_of(name); same >= 0) {
      sources.push_back({argument, same});
    } else if (is_want(parameter)) {
      const std::string wanted = name.substr(want_prefix.size());
      const int index = index_of(wanted);
      if (index < 0 || given[index].kind != Parameter::Kind::tensor)
        detail::refuse(forward.name(), " has no tensor '", wanted, "' to give a gradient to");
      sources.push_back({want, index});
      gradients.push_back(index);
    } else if (parameter.kind != Parameter::Kind::tensor) {
      if (!parameter.has_default)
        detail::refuse(backward.name(), " needs '", name, "', which ", forward.name(), " lacks");
      sources.emplace_back();
    } else if (const std::optional<int> number = name == "grad" ? 0 : numbered(name, "grad")) {
      sources.push_back({gradient, *number});
    } else {
      const std::optional<int> place = numbered(name, "out");
      sources.push_back({output, place ? *place : outputs++});
    }
  }
}

const Kernel* find_backward(const Kernel& forward, std::span<const Kernel> kernels) {
  const auto found =
      std::ranges::find(kernels, forward.name() + std::string(Pairing::suffix), &Kernel::name);
  const bool is_pair = found != kernels.end() && std::ranges::any_of(found->parameters(), is_want);
  return is_pair ? &*found : nullptr;
}

}  // namespace kiln
