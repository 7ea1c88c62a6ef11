#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/internal/geometry.h"
#include "runtime/kernel.h"
#include "runtime/plan.h"

namespace kiln::detail {

/// A kernel as its caller sees it.
struct Interface {
  std::string name;
  std::vector<Parameter> parameters;

  /// Such as "'x'", or "output 1" for the argument after the first output.
  std::string label(int argument) const;
};

/// All that a JIT kernel specialises on for one argument, in a form that is quick to compare.
struct ArgumentKey {
  uint64_t type, constant;

  bool operator==(const ArgumentKey&) const = default;
};

/// `parameter` is null for an output.
ArgumentKey key_of(const Parameter* parameter, const ArgumentType& type);

/// A call's arguments, checked, canonical and in the plan's order. It allocates nothing.
class BoundCall {
 public:
  BoundCall(const Interface& interface, const Call& call);
  /// The first `count` arguments of `other`.
  BoundCall(const BoundCall& other, int count);
  BoundCall(const BoundCall&) = delete;
  BoundCall& operator=(const BoundCall&) = delete;

  /// Replaces an output, or adds the next. False if no memory could hold it.
  bool set_output(int index, const TensorView& tensor);

  const Interface& interface() const { return interface_; }
  int size() const { return size_; }
  int parameter_count() const { return static_cast<int>(interface_.parameters.size()); }
  std::span<const Argument> arguments() const { return {arguments_, static_cast<size_t>(size_)}; }
  std::span<const ArgumentKey> keys() const { return {keys_, static_cast<size_t>(size_)}; }
  bool is_tensor(int index) const { return arguments_[index].kind == Argument::Kind::tensor; }
  const TensorView& tensor(int index) const { return arguments_[index].tensor; }
  const Geometry& geometry(int index) const { return geometries_[index]; }
  /// What the caller gave for a tensor, or its default. Only the first constructor sets it.
  const Argument* source(int index) const { return sources_[index]; }

  /// Such as "a is bf16[128,64], b is bf16[32,8]".
  std::string describe_inputs() const;

 private:
  bool place_tensor(int index, const TensorView& tensor);
  void bind_tensor(int index, const Argument& argument);
  void bind_number(int index, const Parameter& parameter, const Argument& argument);
  void check_names(std::span<const Named> named) const;

  const Interface& interface_;
  int size_ = 0;
  // The unions leave these uninitialised: clearing 15 KiB would cost more than the rest of a call.
  union {
    Argument arguments_[max_arguments];
  };
  union {
    Geometry geometries_[max_arguments];
  };
  ArgumentKey keys_[max_arguments];
  const Argument* sources_[max_arguments];
};

}  // namespace kiln::detail
