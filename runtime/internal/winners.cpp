#include "runtime/internal/winners.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "runtime/internal/evaluator.h"
#include "runtime/internal/files.h"
#include "runtime/internal/text.h"

namespace kiln::detail {
namespace {

constexpr std::string_view end_of_line = "end";
constexpr uintptr_t kept_alignment = 256;

std::string as_field(std::string_view text) {
  std::string field(text);
  std::ranges::replace_if(field, [](unsigned char c) { return c < ' '; }, '?');
  return field;
}

std::string real_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template <class Number>
Number number_in(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) refuse("not a number");
  return value;
}

/// A tensor is its dtype, its address modulo 256, and each extent with its stride: f32+0,8:4,4:1.
std::string text_of(const Argument& argument) {
  if (argument.kind == Argument::Kind::none) return "-";
  if (argument.kind == Argument::Kind::integer) return concat(argument.integer);
  if (argument.kind == Argument::Kind::real) return real_text(argument.real);
  const TensorView& tensor = argument.tensor;
  std::string text =
      concat(tensor.dtype, "+", reinterpret_cast<uintptr_t>(tensor.data) % kept_alignment);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    text += concat(",", tensor.shape[axis], ":", tensor.strides[axis]);
  }
  return text;
}

std::pair<std::string, std::string> halves(const std::string& text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string::npos) refuse("a separator is missing");
  return {text.substr(0, at), text.substr(at + 1)};
}

Argument argument_in(const std::string& text, const Parameter& parameter) {
  if (text == "-") return {};
  if (parameter.kind == Parameter::Kind::real ||
      (parameter.kind == Parameter::Kind::scalar && is_float(parameter.dtype))) {
    return number_in<double>(text);
  }
  if (parameter.kind != Parameter::Kind::tensor) return number_in<int64_t>(text);
  const auto [name, rest] = halves(text, '+');
  const std::vector<std::string> parts = split(rest, ',');
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype || parts.empty() || parts.size() > 1 + max_rank) refuse("not a tensor");
  TensorView tensor{reinterpret_cast<void*>(number_in<uintptr_t>(parts[0])), *dtype};
  for (const std::string& part : std::span(parts).subspan(1)) {
    const auto [extent, stride] = halves(part, ':');
    tensor.shape[tensor.rank] = number_in<int64_t>(extent);
    tensor.strides[tensor.rank++] = number_in<int64_t>(stride);
  }
  return tensor;
}

bool is_optional_constant(const Parameter& parameter) {
  return parameter.has_default && parameter.default_value.kind == Argument::Kind::none &&
         parameter.kind != Parameter::Kind::tensor && parameter.kind != Parameter::Kind::scalar;
}

/// The lowest that can hold a kernel's calls, so that earlier releases read what they can.
std::string version_for(const Interface& interface) {
  return std::ranges::any_of(interface.parameters, is_optional_constant) ? "2" : "1";
}

/// Version 1 has no optional constants. Where the library now has one, it wrote 0 for a call that
/// left it out, or -1 for a convolution's setting of the height or depth.
bool is_absent_in_version_1(const std::string& text, const Parameter& parameter) {
  const bool of_one_axis = parameter.name.ends_with("_h") || parameter.name.ends_with("_d");
  return is_optional_constant(parameter) && text == (of_one_axis ? "-1" : "0");
}

std::vector<Named> by_name(const Interface& interface, std::span<const Argument> arguments) {
  std::vector<Named> named;
  for (const Argument& argument : arguments) {
    named.push_back({interface.parameters[named.size()].name, argument});
  }
  return named;
}

Winner winner_in(const std::vector<std::string>& fields, const Interface& interface) {
  Winner winner{.target = fields[2], .card = fields[3], .seconds = number_in<double>(fields[6])};
  const std::vector<std::string> words = split(fields[4], ' ');
  // Parameters that were added at the end since then take their defaults.
  if (words.size() > interface.parameters.size()) refuse("the parameters have changed");
  std::vector<Argument> arguments;
  for (const std::string& word : words) {
    const Parameter& parameter = interface.parameters[arguments.size()];
    const bool absent = fields[0] == "1" && is_absent_in_version_1(word, parameter);
    arguments.push_back(absent ? Argument() : argument_in(word, parameter));
  }
  const BoundCall checked(interface, {{}, by_name(interface, arguments)});
  winner.arguments.assign(checked.arguments().begin(), checked.arguments().end());
  for (const std::string& word : split(fields[5], ' ')) {
    const auto [name, value] = halves(word, '=');
    winner.configuration.push_back({name, number_in<int64_t>(value)});
  }
  return winner;
}

/// The largest extent of its class.
int64_t ceiling_of(int64_t extent) {
  return extent == 0 ? 0 : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(extent)));
}

}  // namespace

std::string tuning_file() {
  if (std::string path = environment("KILN_TUNING_FILE"); !path.empty()) return path;
  const std::string folder = cache_directory();
  return folder.empty() ? "" : folder + "/tuning.tsv";
}

std::vector<Winner> read_winners(const Interface& interface) {
  std::vector<Winner> winners;
  const File file(open(tuning_file().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) return winners;
  std::string text;
  try {
    text = file.read_all();
  } catch (const Error&) {
    return winners;
  }
  const std::string start = concat("\t", as_field(interface.name), "\t");
  for (std::string& line : split(text, '\n')) {
    if (!line.starts_with("1" + start) && !line.starts_with(version_for(interface) + start))
      continue;
    if (line.ends_with('\r')) line.pop_back();
    const std::vector<std::string> fields = split(line, '\t');
    if (fields.size() != 8 || fields[7] != end_of_line) continue;
    try {
      winners.push_back(winner_in(fields, interface));
    } catch (const Error&) {
      continue;
    }
  }
  return winners;
}

void store_winner(const Interface& interface, const Winner& winner) {
  std::string arguments = " ";  // No field is empty.
  for (const Argument& argument : winner.arguments) arguments += text_of(argument) + " ";
  if (arguments.size() > 1) arguments = arguments.substr(1, arguments.size() - 2);
  std::string line =
      concat(version_for(interface), "\t", as_field(interface.name), "\t", winner.target, "\t",
             as_field(winner.card), "\t", arguments, "\t", describe(winner.configuration), "\t",
             real_text(winner.seconds), "\t", end_of_line, "\n");
  const std::string path = tuning_file();
  if (path.empty()) refuse("there is no place for the winner; set KILN_TUNING_FILE");
  make_directories(path.substr(0, path.rfind('/') + 1));
  // One appending write keeps the lines of processes that tune at once apart.
  const File file(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0644));
  char last = '\n';
  if (file && pread(file.get(), &last, 1, lseek(file.get(), 0, SEEK_END) - 1) == 1 &&
      last != '\n') {
    line.insert(0, "\n");
  }
  if (!file || !file.write_all(line)) {
    refuse("cannot store the winner, ", describe(winner.configuration), ", in ", path, ": ",
           system_error_text());
  }
}

bool same_class_of_sizes(std::span<const Argument> a, std::span<const Argument> b) {
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if (a[i].kind != Argument::Kind::tensor) continue;
    for (int axis = 0; axis < a[i].tensor.rank; ++axis) {
      if (ceiling_of(a[i].tensor.shape[axis]) != ceiling_of(b[i].tensor.shape[axis])) return false;
    }
  }
  return true;
}

std::vector<Winner> winners_for(std::vector<Winner> all, std::string_view target,
                                std::string_view card, const BoundCall& call) {
  const Interface& interface = call.interface();
  const std::string our_card = as_field(card);
  std::vector<Winner> kept;
  for (Winner& winner : all) {
    if (winner.target != target) continue;
    const BoundCall tuned(interface, {{}, by_name(interface, winner.arguments)});
    if (!std::ranges::equal(tuned.keys(), call.keys().first(call.parameter_count()))) continue;
    const auto rival = std::ranges::find_if(kept, [&](const Winner& other) {
      return same_class_of_sizes(other.arguments, winner.arguments);
    });
    if (rival == kept.end()) {
      kept.push_back(std::move(winner));
    } else if (winner.card == our_card || rival->card != our_card) {
      *rival = std::move(winner);
    }
  }
  return kept;
}

ExprId guard_extent(Plan& plan, int argument, int axis, int64_t least, int64_t most) {
  const auto add = [&](const Expr& expression) {
    plan.expressions.push_back(expression);
    return static_cast<ExprId>(plan.expressions.size() - 1);
  };
  const ExprId extent = add({Expr::Op::extent, argument, axis});
  const ExprId above = add({Expr::Op::less, add({.value = least - 1}), extent});
  const ExprId below = add({Expr::Op::less, extent, add({.value = most + 1})});
  return plan.guards.emplace_back(add({Expr::Op::bit_and, above, below}));
}

std::shared_ptr<const Variant> confine(const Variant& variant,
                                       std::span<const Argument> parameters) {
  auto confined = std::make_shared<Variant>(variant);
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].kind != Argument::Kind::tensor) continue;
    for (int axis = 0; axis < parameters[i].tensor.rank; ++axis) {
      const int64_t ceiling = ceiling_of(parameters[i].tensor.shape[axis]);
      guard_extent(confined->plan, i, axis, ceiling == 0 ? 0 : ceiling / 2 + 1, ceiling);
    }
  }
  return confined;
}

void guard_requirements(Plan& plan) {
  const std::vector<Stage> stages = stages_of(plan.expressions);
  std::erase_if(plan.requirements, [&](const Requirement& requirement) {
    if (stages[requirement.condition] != Stage::arguments) return false;
    plan.guards.push_back(requirement.condition);
    return true;
  });
}

}  // namespace kiln::detail
