#include "tools/kiln/command_line.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "runtime/error.h"

namespace kiln::cli {
namespace {

template <class Number>
std::optional<Number> parse(std::string_view text) {
  Number value{};
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

template <class Number>
Number bounded(const std::string& option, const std::string& text, Number lowest, Number highest) {
  const auto value = parse<Number>(text);
  if (value && *value >= lowest && *value <= highest) return *value;
  std::ostringstream message;
  message << option << " takes a number from " << lowest << " to " << highest << ", not '" << text
          << "'";
  throw Error(message.str());
}

bool is_option(std::string_view word) {
  return word.size() > 1 && word[0] == '-' && !parse_real(word);
}

}  // namespace

CommandLine::CommandLine(std::span<const std::string> arguments, std::span<const Option> options) {
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& word = *next++;
    if (word == "--") {
      words_.insert(words_.end(), next, arguments.end());
      return;
    }
    if (!is_option(word)) {
      words_.push_back(word);
      continue;
    }
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const auto option = std::ranges::find(options, name, &Option::name);
    if (option == options.end()) throw Error("unknown option " + name);
    std::vector<std::string>& values = options_[name];
    if (option->takes == Option::Takes::nothing) {
      if (equals != std::string::npos) throw Error(name + " takes no value");
    } else if (equals != std::string::npos) {
      values.push_back(word.substr(equals + 1));
    } else {
      if (next == arguments.end() || is_option(*next)) throw Error(name + " needs a value");
      do values.push_back(*next++);
      while (option->takes == Option::Takes::several && next != arguments.end() &&
             !is_option(*next) && !is_setting(*next));
    }
  }
}

std::optional<std::string> CommandLine::value(const std::string& option) const {
  const std::vector<std::string> all = values(option);
  return all.empty() ? std::nullopt : std::optional(all.back());
}

std::vector<std::string> CommandLine::values(const std::string& option) const {
  return has(option) ? options_.at(option) : std::vector<std::string>();
}

int64_t CommandLine::integer(const std::string& option, int64_t fallback, int64_t lowest,
                             int64_t highest) const {
  return has(option) ? bounded(option, *value(option), lowest, highest) : fallback;
}

double CommandLine::real(const std::string& option, double fallback, double lowest,
                         double highest) const {
  return has(option) ? bounded(option, *value(option), lowest, highest) : fallback;
}

std::optional<int64_t> parse_integer(std::string_view text) { return parse<int64_t>(text); }
std::optional<double> parse_real(std::string_view text) { return parse<double>(text); }

bool is_setting(std::string_view word) {
  const size_t equals = word.find('=');
  return equals != std::string_view::npos && equals > 0 &&
         std::ranges::all_of(word.substr(0, equals),
                             [](unsigned char c) { return std::isalnum(c) || c == '_'; });
}

}  // namespace kiln::cli
