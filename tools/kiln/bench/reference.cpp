#include "tools/kiln/bench/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <future>
#include <numbers>
#include <numeric>
#include <thread>

#include "tools/kiln/bench/attention.h"
#include "tools/kiln/bench/dense_reference.h"

namespace kiln::bench {
namespace {

using Sums = std::vector<Expected>;

int64_t product(const std::vector<int64_t>& shape, size_t from = 0) {
  return std::accumulate(shape.begin() + from, shape.end(), int64_t{1}, std::multiplies());
}

void add(Expected& sum, double term) {
  sum.value += term;
  sum.magnitude += std::abs(term);
}

int64_t whole(const Problem& problem, const std::string& name, int64_t fallback = 0) {
  const auto number = problem.numbers.find(name);
  return number == problem.numbers.end() ? fallback : static_cast<int64_t>(number->second);
}

/// The lines of a tensor along one axis.
struct Lines {
  Lines(const std::vector<int64_t>& shape, int64_t axis) {
    if (shape.empty()) return;
    if (axis < 0) axis += std::ssize(shape);
    length = shape.at(axis);
    stride = product(shape, axis + 1);
    count = product({shape.begin(), shape.begin() + axis}) * stride;
  }
  explicit Lines(const Problem& problem)
      : Lines(problem.tensors[0].shape, whole(problem, "axis", -1)) {}

  int64_t line_of(int64_t index) const {
    return index / (length * stride) * stride + index % stride;
  }
  int64_t place_of(int64_t index) const { return index / stride % length; }
  int64_t index_of(int64_t line, int64_t place) const {
    return (line / stride * length + place) * stride + line % stride;
  }
  /// Calls `visit(index, place)` for each element of a line.
  template <class Visit>
  void walk(int64_t line, Visit visit) const {
    for (int64_t place = 0, index = index_of(line, 0); place < length; ++place, index += stride)
      visit(index, place);
  }

  int64_t length = 1, stride = 1, count = 1;
};

/// `width` sums over all lines. These read whole tensors, so they use every core.
Sums sweep(int64_t lines, int64_t width, const std::function<void(int64_t, Sums&)>& add_line) {
  const int64_t workers =
      std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, lines / 8 + 1);
  std::vector<std::future<Sums>> parts;
  for (int64_t worker = 0; worker < workers; ++worker) {
    parts.push_back(std::async(std::launch::async, [=, &add_line] {
      Sums sums(width);
      for (int64_t line = worker; line < lines; line += workers) add_line(line, sums);
      return sums;
    }));
  }
  Sums totals(width);
  for (std::future<Sums>& part : parts) {
    const Sums sums = part.get();
    for (int64_t i = 0; i < width; ++i)
      totals[i] = {totals[i].value + sums[i].value, totals[i].magnitude + sums[i].magnitude};
  }
  return totals;
}

/// `compute`, called once for each key.
template <class Compute>
auto memoized(Compute compute) {
  return [compute,
          known = std::map<int64_t, decltype(compute(0))>()](int64_t key) mutable -> const auto& {
    const auto found = known.find(key);
    return found != known.end() ? found->second : known[key] = compute(key);
  };
}

/// The element of `tensor` that NumPy's broadcasting puts at `index` of `shape`.
double broadcast_at(const Operand& tensor, const std::vector<int64_t>& shape, int64_t index) {
  int64_t own = 0, stride = 1;
  for (size_t i = 0; i < tensor.shape.size(); index /= shape.rbegin()[i++]) {
    own += index % shape.rbegin()[i] % tensor.shape.rbegin()[i] * stride;
    stride *= tensor.shape.rbegin()[i];
  }
  return tensor.at(own);
}

Reference binary(const Problem& problem, Expected (*operation)(double, double)) {
  const Operand &a = problem.tensors[0], &b = problem.tensors[1];
  std::vector<int64_t> shape(std::max(a.shape.size(), b.shape.size()), 1);
  for (const Operand* tensor : {&a, &b})
    for (size_t i = 0; i < tensor->shape.size(); ++i)
      if (tensor->shape.rbegin()[i] != 1) shape.rbegin()[i] = tensor->shape.rbegin()[i];
  return [&a, &b, operation, shape](int, int64_t index) {
    return operation(broadcast_at(a, shape, index), broadcast_at(b, shape, index));
  };
}

Reference add_elements(const Problem& problem) {
  return binary(problem, [](double a, double b) { return Expected{a + b}; });
}

Reference swiglu(const Problem& problem) {
  return binary(problem, [](double gate, double up) {
    const double y = gate / (1 + std::exp(-gate)) * up;
    return Expected{y, std::abs(y)};
  });
}

Reference convert(const Problem& problem) {
  const auto type = static_cast<DType>(whole(problem, "to", static_cast<int>(f64)));
  return [&x = problem.tensors[0], type](int, int64_t index) {
    const double v = x.at(index);
    return Expected{type == boolean ? v != 0 : is_integer(type) ? std::trunc(v) : v};
  };
}

Reference gelu(const Problem& problem) {
  return
      [&x = problem.tensors[0], approximate = whole(problem, "approximate")](int, int64_t index) {
        const double v = x.at(index),
                     inner = std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v);
        return Expected{
            v / 2 * (1 + (approximate ? std::tanh(inner) : std::erf(v / std::numbers::sqrt2))),
            std::abs(v)};
      };
}

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw.
std::array<uint32_t, 4> philox(uint64_t key, uint64_t counter) {
  const auto low = [](uint64_t v) { return static_cast<uint32_t>(v); };
  std::array<uint32_t, 4> words = {low(counter), low(counter >> 32), 0, 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * words[0], b = uint64_t{0xCD9E8D57} * words[2];
    words = {low(b >> 32) ^ words[1] ^ (low(key) + round * 0x9E3779B9), low(b),
             low(a >> 32) ^ words[3] ^ (low(key >> 32) + round * 0xBB67AE85), low(a)};
  }
  return words;
}

Reference dropout(const Problem& problem) {
  const double p = problem.numbers.at("p");
  return [&x = problem.tensors[0], p, seed = whole(problem, "seed")](int, int64_t index) {
    const bool kept = p < 1 && philox(seed, index / 4)[index % 4] >= std::floor(p * 0x1p32);
    const double y = x.at(index) * (kept ? 1 / (1 - p) : 0);
    return Expected{y, std::abs(y)};
  };
}

Reference transpose(const Problem& problem) {
  const Operand& x = problem.tensors[0];
  const int64_t rank = std::ssize(x.shape);
  if (rank < 2) return convert(problem);
  std::vector<int64_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[(whole(problem, "axis0") + rank) % rank],
            order[(whole(problem, "axis1") + rank) % rank]);
  return [&x, order](int, int64_t index) {
    int64_t source = 0;
    for (auto axis = order.rbegin(); axis != order.rend(); index /= x.shape[*axis++])
      source += index % x.shape[*axis] * product(x.shape, *axis + 1);
    return Expected{x.at(source)};
  };
}

Reference rope(const Problem& problem) {
  std::vector<int64_t> pairs = problem.tensors[0].shape;
  const int64_t half = pairs.back() /= 2, distance = whole(problem, "interleaved") ? 1 : half;
  return [&t = problem.tensors, pairs, half, distance](int, int64_t index) {
    const bool second = index / distance % 2 != 0;
    const int64_t pair = distance == 1 ? index / 2 : index / (2 * half) * half + index % half;
    Expected y;
    add(y, t[0].at(index) * broadcast_at(t[1], pairs, pair));
    add(y, (second ? t[0].at(index - distance) : -t[0].at(index + distance)) *
               broadcast_at(t[2], pairs, pair));
    return y;
  };
}

Reference embedding(const Problem& problem) {
  return [&indices = problem.tensors[0], &weight = problem.tensors[1]](int, int64_t index) {
    const int64_t width = weight.shape[1], row = static_cast<int64_t>(indices.at(index / width));
    return Expected{weight.at(row * width + index % width)};
  };
}

Reference sum(const Problem& problem) {
  return [&x = problem.tensors[0], lines = Lines(problem)](int, int64_t line) {
    Expected total;
    lines.walk(line, [&](int64_t index, int64_t) { add(total, x.at(index)); });
    return total;
  };
}

Reference cumsum(const Problem& problem) {
  const Lines lines(problem);
  auto running = memoized([&x = problem.tensors[0], lines](int64_t line) {
    Sums sums;
    Expected total;
    lines.walk(line, [&](int64_t index, int64_t) {
      add(total, x.at(index));
      sums.push_back(total);
    });
    return sums;
  });
  return [lines, running](int, int64_t index) mutable {
    return running(lines.line_of(index))[lines.place_of(index)];
  };
}

/// Gives the k greatest of each line as output `first_output`, and their places as the next.
template <int first_output>
Reference greatest(const Problem& problem) {
  const Lines lines(problem);
  const int64_t k = whole(problem, "k", 1);
  auto ranking = memoized([&x = problem.tensors[0], lines, k](int64_t line) {
    std::vector<std::pair<double, int64_t>> elements;
    lines.walk(line,
               [&](int64_t index, int64_t place) { elements.emplace_back(x.at(index), place); });
    std::ranges::partial_sort(elements, elements.begin() + k, {}, [](const auto& element) {
      const bool number = !std::isnan(element.first);
      return std::tuple(number, number ? -element.first : 0, element.second);
    });
    return std::vector(elements.begin(), elements.begin() + k);
  });
  return [k, ranking](int output, int64_t index) mutable {
    const auto [value, place] = ranking(index / k)[index % k];
    return Expected{output == first_output ? value : static_cast<double>(place)};
  };
}

double log_sum_exp(const Operand& x, const Lines& lines, int64_t line) {
  double top = -std::numeric_limits<double>::infinity(), total = 0;
  lines.walk(line, [&](int64_t index, int64_t) { top = std::max(top, x.at(index)); });
  lines.walk(line, [&](int64_t index, int64_t) { total += std::exp(x.at(index) - top); });
  return top + std::log(total);
}

Reference softmax_along(const Operand& x, const Lines& lines) {
  auto normalizer = memoized([&x, lines](int64_t line) { return log_sum_exp(x, lines, line); });
  return [&x, lines, normalizer](int, int64_t index) mutable {
    const double exponent = x.at(index) - normalizer(lines.line_of(index)), y = std::exp(exponent);
    return Expected{y, y == 0 ? 0 : y * (2 - exponent / 4)};
  };
}

Reference softmax(const Problem& problem) {
  return softmax_along(problem.tensors[0], Lines(problem));
}

Reference softmax_backward(const Problem& problem) {
  const Operand &grad = problem.tensors[0], &y = problem.tensors[1];
  const Lines lines(problem);
  auto dots = memoized([&grad, &y, lines](int64_t line) {
    Expected dot;
    lines.walk(line, [&](int64_t index, int64_t) { add(dot, grad.at(index) * y.at(index)); });
    return dot;
  });
  return [&grad, &y, lines, dots](int, int64_t index) mutable {
    const Expected dot = dots(lines.line_of(index));
    return Expected{y.at(index) * (grad.at(index) - dot.value),
                    std::abs(y.at(index)) * (std::abs(grad.at(index)) + dot.magnitude)};
  };
}

/// The last two tensors of a cross-entropy.
struct Labelled {
  explicit Labelled(const Problem& problem)
      : logits(problem.tensors.rbegin()[1]),
        target(problem.tensors.back()),
        lines(logits.shape, logits.shape.size() > 1 ? 1 : 0),
        ignored(problem.numbers.at("ignore_index")),
        reduce(whole(problem, "reduce") != 0) {
    for (int64_t line = 0; reduce && line < lines.count; ++line)
      counted += target.at(line) != ignored;
  }

  Expected loss(int64_t line) const {
    if (target.at(line) == ignored) return {};
    Expected difference{0, 1};
    add(difference, log_sum_exp(logits, lines, line));
    add(difference, -logits.at(lines.index_of(line, static_cast<int64_t>(target.at(line)))));
    return difference;
  }

  const Operand &logits, &target;
  Lines lines;
  double ignored, counted = 0;
  bool reduce;
};

Reference cross_entropy(const Problem& problem) {
  const Labelled batch(problem);
  if (!batch.reduce) return [batch](int, int64_t line) { return batch.loss(line); };
  const auto add_loss = [&](int64_t line, Sums& sums) { add(sums[0], batch.loss(line).value); };
  const double mean = sweep(batch.lines.count, 1, add_loss)[0].value / batch.counted;
  return [mean](int, int64_t) { return Expected{mean, std::abs(mean) + 2}; };
}

Reference cross_entropy_backward(const Problem& problem) {
  const Labelled batch(problem);
  return [batch, &grad = problem.tensors[0],
          probability = softmax_along(batch.logits, batch.lines)](int, int64_t index) {
    const int64_t line = batch.lines.line_of(index);
    if (batch.target.at(line) == batch.ignored) return Expected{};
    const double weight = batch.reduce ? grad.at(0) / batch.counted : grad.at(line);
    const double hit = batch.target.at(line) == static_cast<double>(batch.lines.place_of(index));
    const Expected p = probability(0, index);
    return Expected{(p.value - hit) * weight, (p.magnitude + hit) * std::abs(weight)};
  };
}

/// Only an RMS norm's may be absent.
double eps_of(const Problem& problem) {
  const auto given = problem.numbers.find("eps");
  if (given != problem.numbers.end()) return given->second;
  return epsilon_of(problem.tensors[0].dtype == f64 ? f64 : f32);
}

/// How a norm maps one stretch of `length` elements of x.
struct Standardizer {
  Standardizer() = default;
  Standardizer(const Operand& x, int64_t line, int64_t length, bool centred, double eps) {
    const auto count = static_cast<double>(length);
    double squares = 0;
    for (int64_t i = 0; centred && i < length; ++i) mean += x.at(line * length + i);
    mean /= count;
    for (int64_t i = 0; i < length; ++i) squares += std::pow(x.at(line * length + i) - mean, 2);
    scale = 1 / std::sqrt(squares / count + eps);
  }

  double operator()(double v) const { return (v - mean) * scale; }
  /// What the mean's own rounding error does to a result, as a magnitude.
  double slack() const { return mean == 0 ? 0 : 1 + std::abs(mean) * scale; }

  double mean = 0, scale = 1;
};

/// RMS norm has no bias, and group norm has groups.
Reference norm(const Problem& problem) {
  const Operand& x = problem.tensors[0];
  const int64_t groups = whole(problem, "groups");
  const int64_t length = groups ? product(x.shape, 1) / groups : x.shape.back();
  const Lines channels(x.shape, groups ? 1 : -1);
  const bool centred = problem.tensors.size() == 3;
  auto maps = memoized([&x, length, centred, eps = eps_of(problem)](int64_t line) {
    return Standardizer(x, line, length, centred, eps);
  });
  return [&t = problem.tensors, length, channels, centred, maps](int, int64_t index) mutable {
    const Standardizer& map = maps(index / length);
    const double weight = t[1].at(channels.place_of(index));
    Expected y{0, map.slack() * std::abs(weight)};
    add(y, map(t[0].at(index)) * weight);
    if (centred) add(y, t[2].at(channels.place_of(index)));
    return y;
  };
}

template <bool centred>
Reference norm_backward(const Problem& problem) {
  const Operand &grad = problem.tensors[0], &x = problem.tensors[1], &weight = problem.tensors[2];
  const Lines lines(x.shape, -1);
  const double eps = eps_of(problem), count = static_cast<double>(lines.length);
  const Sums columns = sweep(lines.count, 2 * lines.length, [&](int64_t line, Sums& sums) {
    const Standardizer map(x, line, lines.length, centred, eps);
    lines.walk(line, [&](int64_t index, int64_t place) {
      add(sums[place], grad.at(index) * map(x.at(index)));
      sums[place].magnitude += std::abs(grad.at(index)) * map.slack();
      add(sums[lines.length + place], grad.at(index));
    });
  });
  auto rows = memoized([&grad, &x, &weight, lines, eps, count](int64_t line) {
    const Standardizer map(x, line, lines.length, centred, eps);
    Expected along, level;
    lines.walk(line, [&](int64_t index, int64_t place) {
      add(along, grad.at(index) * weight.at(place) * map(x.at(index)) / count);
      add(level, centred ? grad.at(index) * weight.at(place) / count : 0);
    });
    return std::tuple(map, along, level);
  });
  return [&grad, &x, &weight, lines, columns, rows](int output, int64_t index) mutable {
    if (output > 0) return columns[(output - 1) * lines.length + index];
    const auto& [map, along, level] = rows(index / lines.length);
    const double own = grad.at(index) * weight.at(index % lines.length), normal = map(x.at(index));
    const double size = std::abs(own) + std::abs(normal) * along.magnitude + level.magnitude;
    return Expected{(own - normal * along.value - level.value) * map.scale,
                    size * (1 + map.slack()) * map.scale};
  };
}

template <bool average>
Reference pool2d(const Problem& problem) {
  const int64_t size = whole(problem, "kernel_size"), padding = whole(problem, "padding");
  const int64_t stride = whole(problem, "stride", size);
  const int64_t dilation = whole(problem, "dilation", 1), span = (size - 1) * dilation + 1;
  const bool ceil_mode = whole(problem, "ceil_mode", 0) != 0;
  const auto count = [=](int64_t extent) {
    const int64_t windows =
        (extent + 2 * padding - span + (ceil_mode ? stride - 1 : 0)) / stride + 1;
    return ceil_mode && (windows - 1) * stride >= extent + padding ? windows - 1 : windows;
  };
  return [=, &x = problem.tensors[0]](int, int64_t index) {
    const int64_t height = x.shape.rbegin()[1], width = x.shape.back();
    const int64_t down = count(height), across = count(width), plane = index / (down * across);
    const int64_t top = index / across % down * stride - padding,
                  left = index % across * stride - padding;
    const int64_t bottom = std::min(top + span, height + padding),
                  right = std::min(left + span, width + padding);
    Expected y{average ? 0 : -std::numeric_limits<double>::infinity()};
    for (int64_t i = top; i < bottom; i += dilation) {
      for (int64_t j = left; j < right; j += dilation) {
        if (i < 0 || i >= height || j < 0 || j >= width) continue;
        const double v = x.at((plane * height + i) * width + j);
        if (average) add(y, v / static_cast<double>((bottom - top) * (right - left)));
        if (!average && (v > y.value || std::isnan(v))) y.value = v;
      }
    }
    return y;
  };
}

struct Entry {
  std::string_view kernel;
  size_t tensors;
  std::vector<std::string_view> numbers;  ///< Those that it cannot do without.
  Reference (*make)(const Problem&);
};

const Entry entries[] = {
    {"add", 2, {}, add_elements},
    {"argmax", 1, {}, greatest<-1>},
    {"attention", 3, {}, attention},
    {"attention_plain", 3, {}, attention},
    {"avg_pool2d", 1, {"kernel_size"}, pool2d<true>},
    {"cast", 1, {"to"}, convert},
    {"copy", 1, {}, convert},
    {"cross_entropy", 2, {"ignore_index", "reduce"}, cross_entropy},
    {"cross_entropy_backward", 3, {"ignore_index", "reduce"}, cross_entropy_backward},
    {"cumsum", 1, {}, cumsum},
    {"dropout", 1, {"p", "seed"}, dropout},
    {"embedding", 2, {}, embedding},
    {"gelu", 1, {}, gelu},
    {"group_norm", 3, {"groups", "eps"}, norm},
    {"layer_norm", 3, {"eps"}, norm},
    {"layer_norm_backward", 3, {"eps"}, norm_backward<true>},
    {"max", 1, {}, greatest<0>},
    {"max_pool2d", 1, {"kernel_size"}, pool2d<false>},
    {"rms_norm", 2, {}, norm},
    {"rms_norm_backward", 3, {}, norm_backward<false>},
    {"rope", 3, {}, rope},
    {"softmax", 1, {}, softmax},
    {"softmax_backward", 2, {}, softmax_backward},
    {"sum", 1, {}, sum},
    {"swiglu", 2, {}, swiglu},
    {"top_k", 1, {"k"}, greatest<0>},
    {"transpose", 1, {"axis0", "axis1"}, transpose},
};

}  // namespace

double epsilon_of(DType dtype) {
  switch (dtype) {
    case e5m2: return 0x1p-2;
    case e4m3: return 0x1p-3;
    case bf16: return 0x1p-7;
    case f16:
    case tf32: return 0x1p-10;
    case f32: return 0x1p-23;
    case f64: return 0x1p-52;
    default: return 0;
  }
}

bool Expected::admits(double actual, DType dtype) const {
  if (!is_float(dtype)) return actual == value;
  alignas(8) char element[8];
  encode(dtype, value, element);
  const double rounded = decode(dtype, element);
  if (actual == rounded || (std::isnan(actual) && std::isnan(value))) return true;
  if (!std::isfinite(value)) return false;
  const double smallest_step = dtype == e4m3   ? 0x1p-9
                               : dtype == e5m2 ? 0x1p-16
                               : dtype == f16  ? 0x1p-24
                                               : 0x1p-126;
  const double summing = 8 * epsilon_of(dtype == f64 ? f64 : f32) * magnitude;
  return std::abs(actual - value) <= epsilon_of(dtype) * std::abs(value) + summing + smallest_step;
}

void Problem::set_numbers(std::span<const Parameter> parameters, std::span<const Named> given) {
  for (const Parameter& parameter : parameters) {
    const auto found = std::ranges::find(given, parameter.name, &Named::name);
    const Argument& value = found != given.end() ? found->value : parameter.default_value;
    if (value.kind == Argument::Kind::real) numbers[parameter.name] = value.real;
    if (value.kind == Argument::Kind::integer)
      numbers[parameter.name] = static_cast<double>(value.integer);
  }
}

Reference reference_for(const std::string& kernel, const Problem& problem) {
  const auto given = [&](std::string_view name) { return problem.numbers.contains(name); };
  // These settings are held to PyTorch, in tests/python.
  const auto is_other = [](const auto& number) {
    const auto& [name, value] = number;
    if (name.starts_with("want_")) return value == 0;
    return name == "width" ||
           (value != 0 && (name == "offset" || name == "label_smoothing" || name == "z_loss"));
  };
  if (std::ranges::any_of(problem.numbers, is_other) ||
      (kernel.starts_with("cross_entropy") && given("softcap")))
    return {};
  for (const Entry& entry : entries)
    if (entry.kernel == kernel && entry.tensors == problem.tensors.size() &&
        std::ranges::all_of(entry.numbers, given))
      return entry.make(problem);
  return dense_reference(kernel, problem);
}

}  // namespace kiln::bench
