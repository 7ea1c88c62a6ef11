#include "runtime/internal/bound_call.h"

#include <bit>
#include <memory>

#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

using Kind = Argument::Kind;

ArgumentKey tensor_key(DType dtype, int rank, const TensorClass& layout) {
  const auto byte = [](auto value, int place) {
    return static_cast<uint64_t>(static_cast<uint8_t>(value)) << (8 * place);
  };
  return {byte(dtype, 0) | byte(rank, 1) | byte(layout.unit_axis, 2) |
              byte(layout.aligned_base, 3) | byte(layout.aligned_strides, 4) |
              byte(layout.aligned_extent, 5) | byte(layout.small, 6) | byte(1, 7),
          0};
}

ArgumentKey number_key(const Parameter& parameter, const Argument& value) {
  // One variant serves a run-time number whether it is given or not.
  if (parameter.kind == Parameter::Kind::scalar) return {1, 0};
  if (value.kind == Kind::none) return {};
  const bool is_real = value.kind == Kind::real;
  if (parameter.kind != Parameter::Kind::real) return {1, static_cast<uint64_t>(value.integer)};
  return {1, std::bit_cast<uint64_t>(is_real ? value.real : static_cast<double>(value.integer))};
}

const char* kind_name(Kind kind) {
  switch (kind) {
    case Kind::tensor: return "a tensor";
    case Kind::integer: return "an integer";
    case Kind::real: return "a real number";
    default: return "nothing";
  }
}

bool fits(int64_t value, DType dtype) {
  if (dtype == boolean) return value == 0 || value == 1;
  const int bits = 8 * size_of(dtype);
  if (bits == 64) return true;
  if (is_unsigned(dtype)) return value >= 0 && value < (int64_t{1} << bits);
  return value >= -(int64_t{1} << (bits - 1)) && value < (int64_t{1} << (bits - 1));
}

}  // namespace

std::string Interface::label(int argument) const {
  const int output = argument - static_cast<int>(parameters.size());
  return output < 0 ? concat("'", parameters[argument].name, "'") : concat("output ", output);
}

ArgumentKey key_of(const Parameter* parameter, const ArgumentType& type) {
  if (type.kind == Kind::tensor) return tensor_key(type.dtype, type.rank, type.layout);
  return number_key(*parameter, type.kind == Kind::none ? Argument() : type.constant);
}

BoundCall::BoundCall(const Interface& interface, const Call& call) : interface_(interface) {
  if (!call.named.empty()) check_names(call.named);
  size_t next = 0;
  for (const Parameter& parameter : interface.parameters) {
    const Argument* value = nullptr;
    for (const Named& named : call.named) {
      if (named.name == parameter.name) value = &named.value;
    }
    if (value == nullptr && parameter.has_default) value = &parameter.default_value;
    if (value == nullptr) {
      if (next == call.positional.size()) {
        refuse(interface.name, ": ", interface.label(size_), " is missing");
      }
      value = &call.positional[next++];
    }

    const bool optional = parameter.has_default && parameter.default_value.kind == Kind::none;
    if (optional && value->kind == Kind::none) {
      std::construct_at(&arguments_[size_]);
      geometries_[size_] = {};
      keys_[size_] = number_key(parameter, *value);
    } else if (parameter.kind == Parameter::Kind::tensor) {
      bind_tensor(size_, *value);
    } else {
      bind_number(size_, parameter, *value);
    }
    ++size_;
  }
  for (const Argument& output : call.positional.subspan(next)) {
    if (size_ == max_arguments) refuse(interface.name, ": more than ", max_arguments, " arguments");
    if (output.kind != Kind::tensor) {
      refuse(interface.name, ": ", interface.label(size_), " must be a tensor, not ",
             kind_name(output.kind), "\n  a parameter that has a default is passed by name");
    }
    bind_tensor(size_++, output);
  }
}

BoundCall::BoundCall(const BoundCall& other, int count)
    : interface_(other.interface_), size_(count) {
  std::uninitialized_copy_n(other.arguments_, count, arguments_);
  std::uninitialized_copy_n(other.geometries_, count, geometries_);
  std::uninitialized_copy_n(other.keys_, count, keys_);
}

void BoundCall::check_names(std::span<const Named> named) const {
  for (size_t i = 0; i < named.size(); ++i) {
    bool known = false;
    for (const Parameter& parameter : interface_.parameters)
      known |= parameter.name == named[i].name;
    if (!known) {
      std::string names;
      for (const Parameter& p : interface_.parameters)
        names += (names.empty() ? "" : ", ") + p.name;
      refuse(interface_.name, " has no parameter '", named[i].name, "'; it takes ",
             names.empty() ? "none" : names);
    }
    for (size_t j = 0; j < i; ++j) {
      if (named[j].name == named[i].name) {
        refuse(interface_.name, ": '", named[i].name, "' is given twice");
      }
    }
  }
}

bool BoundCall::place_tensor(int index, const TensorView& tensor) {
  TensorView& placed = std::construct_at(&arguments_[index], tensor)->tensor;
  geometries_[index] = canonicalize(placed);
  keys_[index] = tensor_key(placed.dtype, placed.rank, geometries_[index].layout);
  return geometries_[index].valid;
}

bool BoundCall::set_output(int index, const TensorView& tensor) {
  if (index == size_) ++size_;
  return place_tensor(index, tensor);
}

void BoundCall::bind_tensor(int index, const Argument& argument) {
  const auto wrong = [&](const auto&... pieces) {
    refuse(interface_.name, ": ", interface_.label(index), pieces...);
  };
  if (argument.kind != Kind::tensor) wrong(" must be a tensor, not ", kind_name(argument.kind));
  sources_[index] = &argument;
  const TensorView& view = argument.tensor;
  if (view.rank < 0 || view.rank > max_rank) {
    wrong(" has ", view.rank, " axes; the most is ", max_rank);
  }
  if (view.dtype > e5m2) wrong(" has an unknown dtype");
  if (!place_tensor(index, view)) {
    wrong(", ", describe(view), ", has a negative extent or reaches past any memory");
  }
  if ((reinterpret_cast<uintptr_t>(tensor(index).data) & (size_of(view.dtype) - 1)) != 0) {
    wrong(" is misaligned: the address of ", view.dtype, " elements must be a multiple of ",
          size_of(view.dtype));
  }
}

void BoundCall::bind_number(int index, const Parameter& parameter, const Argument& argument) {
  const auto wrong = [&](const auto&... pieces) {
    refuse(interface_.name, ": ", interface_.label(index), " must be ", pieces...);
  };
  const bool is_scalar = parameter.kind == Parameter::Kind::scalar;
  if (parameter.kind == Parameter::Kind::real || (is_scalar && is_float(parameter.dtype))) {
    if (argument.kind != Kind::real && argument.kind != Kind::integer) {
      wrong("a number, not ", kind_name(argument.kind));
    }
    const bool is_real = argument.kind == Kind::real;
    std::construct_at(&arguments_[index],
                      is_real ? argument.real : static_cast<double>(argument.integer));
  } else {
    const bool is_flag =
        parameter.kind == Parameter::Kind::flag || (is_scalar && parameter.dtype == boolean);
    const bool is_dtype = parameter.kind == Parameter::Kind::dtype;
    const char* wanted = is_flag ? "true or false" : is_dtype ? "a dtype" : "an integer";
    if (argument.kind != Kind::integer) wrong(wanted, ", not ", kind_name(argument.kind));
    const int64_t value = argument.integer;
    if ((is_flag && !fits(value, boolean)) ||
        (is_dtype && (value < 0 || value > static_cast<int>(e5m2)))) {
      wrong(wanted, ", not ", value);
    }
    if (is_scalar && !fits(value, parameter.dtype)) {
      wrong("an integer that fits ", parameter.dtype, ", not ", value);
    }
    std::construct_at(&arguments_[index], value);
  }
  geometries_[index] = {};
  keys_[index] = number_key(parameter, arguments_[index]);
}

std::string BoundCall::describe_inputs() const {
  std::string text;
  for (int i = 0; i < parameter_count(); ++i) {
    if (!is_tensor(i)) continue;
    text += concat(text.empty() ? "" : ", ", interface_.parameters[i].name, " is ",
                   describe(tensor(i)));
  }
  return text;
}

}  // namespace kiln::detail
