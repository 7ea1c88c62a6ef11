#pragma once

#include <optional>
#include <ranges>
#include <tuple>

#include "tensor.h"

// A call gives a kernel's outputs in the order of their `output` declarations. If its function
// returns anything, that must say the same.
namespace kiln::detail {

/// What a function returned, part by part.
class KILN_API Returned {
 public:
  Returned();
  Returned(const Returned&) = delete;
  Returned& operator=(const Returned&) = delete;
  ~Returned();

  /// Null stands for something that is no tensor.
  void add(const Tensor* tensor);
  void check() const;

 private:
  std::vector<std::optional<Tensor>> parts_;
};

struct AnyMember {
  template <class T>
  operator T() const;
};

template <class T, class... Members>
constexpr size_t member_count() {
  if constexpr (requires { T{Members()..., AnyMember()}; })
    return member_count<T, Members..., AnyMember>();
  else
    return sizeof...(Members);
}

/// Adds the tensors in a tensor, an optional, a container, a tuple or a struct of up to four
/// members.
template <class T>
void add_tensors(Returned& all, const T& value) {
  [[maybe_unused]] const auto add = [&](const auto&... parts) { (add_tensors(all, parts), ...); };
  if constexpr (std::same_as<T, Tensor>) {
    if (value.defined()) all.add(&value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) add(*value);
  } else if constexpr (std::ranges::range<T>) {
    for (const auto& part : value) add(part);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply(add, value);
  } else if constexpr (!std::is_aggregate_v<T> || std::derived_from<T, Value>) {
    all.add(nullptr);
  } else if constexpr (member_count<T>() == 1) {
    const auto& [a] = value;
    add(a);
  } else if constexpr (member_count<T>() == 2) {
    const auto& [a, b] = value;
    add(a, b);
  } else if constexpr (member_count<T>() == 3) {
    const auto& [a, b, c] = value;
    add(a, b, c);
  } else if constexpr (member_count<T>() == 4) {
    const auto& [a, b, c, d] = value;
    add(a, b, c, d);
  } else {
    all.add(nullptr);
  }
}

}  // namespace kiln::detail
