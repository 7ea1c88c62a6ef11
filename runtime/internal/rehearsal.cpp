#include "runtime/internal/rehearsal.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "runtime/internal/launcher.h"
#include "runtime/internal/parallel.h"
#include "runtime/internal/race.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

constexpr size_t alignment = 256, most_copies = 32;
// Results are compared in stretches, each against the typical size of its own elements.
constexpr size_t stretch_bytes = 64 << 10;

struct Span {
  char* begin;
  size_t bytes;
};

Span span_of(const Argument& argument) {
  if (argument.kind != Argument::Kind::tensor) return {};
  TensorView tensor = argument.tensor;
  const Footprint footprint = canonicalize(tensor).footprint;
  return {reinterpret_cast<char*>(footprint.begin), footprint.end - footprint.begin};
}

void move(TensorView& tensor, const char* from, const char* to) {
  const auto number = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  tensor.data = reinterpret_cast<void*>(number(tensor.data) - number(from) + number(to));
}

/// The distance from 1 to the next number.
double epsilon_of(DType dtype) {
  switch (dtype) {
    case e5m2: return 0x1p-2;
    case e4m3: return 0x1p-3;
    case bf16: return 0x1p-7;
    case f16:
    case tf32: return 0x1p-10;
    case f32: return 0x1p-23;
    default: return 0x1p-52;
  }
}

double typical_size(DType dtype, const std::string& bytes) {
  double sum = 0, terms = 0;
  for (size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
    const double value = decode(dtype, &bytes[at]);
    if (std::isfinite(value)) sum += value * value, ++terms;
  }
  return terms > 0 ? std::sqrt(sum / terms) : 0;
}

/// The place in bytes of an element that differs by more than rounding explains.
std::optional<size_t> find_mismatch(DType dtype, const std::string& ours,
                                    const std::string& theirs) {
  if (ours == theirs) return {};
  const size_t size = size_of(dtype);
  const double epsilon = epsilon_of(dtype);
  // A sum's error goes with the typical element, even where the sum itself is near zero.
  const double slack = (size < 4 || dtype == tf32 ? 2 : 1024) * typical_size(dtype, theirs);
  // Of millions of sums of rounded terms, a few are further off.
  size_t outliers = size == 2 ? ours.size() / size / 4096 : 0;
  for (size_t at = 0; at < ours.size(); at += size) {
    if (ours.compare(at, size, theirs, at, size) == 0) continue;
    const double a = decode(dtype, &ours[at]), b = decode(dtype, &theirs[at]);
    if (std::isnan(a) && std::isnan(b)) continue;
    if (!is_float(dtype) || !std::isfinite(b)) return at;
    const double bound = epsilon * (2 * std::abs(b) + slack);
    if (std::abs(a - b) <= bound) continue;
    if (outliers-- == 0 || std::isnan(a) || std::abs(a - b) > 4 * bound) return at;
  }
  return {};
}

}  // namespace

Rehearsal::Rehearsal(const Kernel& kernel, Device& device, const Call& call)
    : device_(device),
      interface_{kernel.name(), {kernel.parameters().begin(), kernel.parameters().end()}} {
  const BoundCall bound(interface_, call);
  check_devices(bound, device);
  originals_.assign(bound.arguments().begin(), bound.arguments().end());
  const std::vector<TensorView> outputs = kernel.outputs(device, call);
  originals_.insert(originals_.end(), outputs.begin() + (bound.size() - bound.parameter_count()),
                    outputs.end());
  const auto variant = kernel.variant(device.target(), call);
  size_t bytes = 1;
  for (int i = 0; i < std::ssize(originals_); ++i) {
    const bool is_output = i >= bound.parameter_count();
    const size_t size = span_of(originals_[i]).bytes;
    if (size == 0) continue;
    bytes += size;
    if (originals_[i].tensor.data == nullptr) make_up(originals_[i].tensor, is_output);
    if (is_output || variant->plan.signature[i].written) written_.push_back(i);
  }

  const size_t l2_bytes = device.card().value_or(Card{}).l2_bytes;
  copies_.assign(std::min(3 * l2_bytes / bytes + 1, most_copies), originals_);
  for (std::vector<Argument>& copy : copies_) {
    for (Argument& argument : copy) {
      if (span_of(argument).bytes > 0) argument.tensor = copy_of(argument.tensor);
    }
  }
}

void* Rehearsal::allocate(size_t bytes) {
  Device* device = &device_;
  return memory_.emplace_back(device->allocate(bytes), [=](void* at) { device->release(at); })
      .get();
}

TensorView Rehearsal::copy_of(const TensorView& tensor) {
  const Span span = span_of(tensor);
  const size_t skew = reinterpret_cast<uintptr_t>(span.begin) % alignment;
  char* begin = static_cast<char*>(allocate(skew + span.bytes)) + skew;
  device_.copy(begin, span.begin, span.bytes);
  TensorView copy = tensor;
  move(copy, span.begin, begin);
  copy.read_only = false;
  return copy;
}

void Rehearsal::make_up(TensorView& tensor, bool is_output) {
  const Span span = span_of(tensor);
  char* begin = static_cast<char*>(allocate(span.bytes));
  move(tensor, span.begin, begin);
  tensor.fresh = is_output;
  if (is_output) return device_.fill(begin, 0, span.bytes, nullptr);

  // It repeats with a prime period, so that rows differ. Integers may be indices, and so are small.
  // A list of them may be offsets, and so never falls.
  constexpr size_t period = 131071;
  const size_t size = size_of(tensor.dtype);
  std::string bytes(std::min(span.bytes, period * size), '\0');
  std::mt19937 engine(memory_.size());
  std::normal_distribution<float> normal;
  for (size_t at = 0; at < bytes.size(); at += size) {
    const bool one = tensor.rank == 1 ? 2 * at >= bytes.size() : engine() % 2 != 0;
    encode(tensor.dtype, is_float(tensor.dtype) ? normal(engine) : one, &bytes[at]);
  }
  device_.upload(begin, bytes.data(), bytes.size());
  for (size_t filled = bytes.size(); filled < span.bytes; filled *= 2) {
    device_.copy(begin + filled, begin, std::min(filled, span.bytes - filled));
  }
}

template <class Action>
auto Rehearsal::with_call(size_t copy, const Action& action) const {
  const std::vector<Argument>& arguments = copies_[copy % copies_.size()];
  std::vector<Named> named;
  for (const Parameter& parameter : interface_.parameters) {
    named.push_back({parameter.name, arguments[named.size()]});
  }
  return action(Call{std::span(arguments).subspan(named.size()), named, workspace_});
}

void Rehearsal::reserve_workspace(const Kernel& kernel) {
  // The simulator's own is better: it finds reads of what was never written.
  if (device_.is_simulator()) return;
  const size_t bytes =
      with_call(0, [&](const Call& call) { return kernel.workspace_bytes(device_, call); });
  if (bytes > workspace_.bytes) workspace_ = {allocate(bytes), bytes};
}

Rehearsal::Results Rehearsal::run(const Kernel& kernel) {
  for (const int index : written_) {
    const Span original = span_of(originals_[index]);
    device_.copy(span_of(copies_[0][index]).begin, original.begin, original.bytes);
  }
  reserve_workspace(kernel);
  with_call(0, [&](const Call& call) { kernel.launch(device_, call); });

  Results results;
  for (const int index : written_) {
    const Span span = span_of(copies_[0][index]);
    const size_t count = (span.bytes + stretch_bytes - 1) / stretch_bytes;
    const size_t size = std::min(stretch_bytes, span.bytes);
    const size_t element = size_of(originals_[index].tensor.dtype);
    for (size_t i = 0; i < count; ++i) {
      const size_t place = count == 1 ? 0 : (span.bytes - size) / element * i / (count - 1);
      std::string bytes(size, '\0');
      device_.download(bytes.data(), span.begin + place * element, size);
      results.stretches.push_back({index, place, std::move(bytes)});
    }
  }
  return results;
}

void Rehearsal::launch(const Kernel& kernel, WorkspaceView workspace) {
  with_call(turn_++, [&](const Call& call) {
    kernel.launch(device_, {call.positional, call.named, workspace});
  });
}

std::string Rehearsal::difference(const Results& results, const Results& expected) const {
  std::vector<std::optional<size_t>> found(results.stretches.size());
  const auto dtype_of = [&](size_t i) {
    return originals_[results.stretches[i].argument].tensor.dtype;
  };
  in_parallel(found.size(), [&](size_t i) {
    found[i] = find_mismatch(dtype_of(i), results.stretches[i].bytes, expected.stretches[i].bytes);
  });
  for (size_t i = 0; i < found.size(); ++i) {
    const std::optional<size_t> at = found[i];
    if (!at) continue;
    const auto& [argument, offset, ours] = results.stretches[i];
    return concat(interface_.label(argument), " has ", decode(dtype_of(i), &ours[*at]), ", not ",
                  decode(dtype_of(i), &expected.stretches[i].bytes[*at]), ", at offset ",
                  offset + *at / size_of(dtype_of(i)));
  }
  return {};
}

std::vector<double> Rehearsal::race(std::span<const Kernel* const> kernels, double seconds) {
  std::vector<std::function<void()>> contenders;
  for (const Kernel* kernel : kernels) {
    reserve_workspace(*kernel);
    contenders.emplace_back([this, kernel] {
      with_call(turn_++, [&](const Call& call) { kernel->launch(device_, call); });
    });
  }
  return detail::race(device_, contenders, seconds);
}

}  // namespace kiln::detail
