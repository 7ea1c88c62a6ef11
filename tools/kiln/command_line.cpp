#include "tools/kiln/command_line.h"

#include <CLI/CLI.hpp>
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
  CLI::App parser;
  parser.set_help_flag();
  parser.allow_extras();
  for (const auto& [name, takes] : options) {
    if (takes == Option::Takes::nothing)
      parser.add_flag(std::string(name))->disable_flag_override();
    else
      parser.add_option(std::string(name))->take_all();
  }
  // CLI11 cannot end a list of values at a KEY=VALUE, so each value gets its option again.
  const auto end = std::ranges::find(arguments, "--");
  std::vector<std::string> given;
  const Option* list = nullptr;
  for (auto word = arguments.begin(); word != end; ++word) {
    if (is_option(*word) || is_setting(*word)) list = nullptr;
    if (list != nullptr && given.back() != list->name) given.emplace_back(list->name);
    const auto option = std::ranges::find(options, *word, &Option::name);
    if (option != options.end() && option->takes != Option::Takes::nothing) {
      if (word + 1 == end || is_option(word[1])) throw Error(*word + " needs a value");
      if (option->takes == Option::Takes::several) list = &*option;
    }
    given.push_back(*word);
  }
  try {
    parser.parse(std::vector(given.rbegin(), given.rend()));
  } catch (const CLI::ParseError& error) {
    throw Error(error.what());
  }
  words_ = parser.remaining();
  if (const auto unknown = std::ranges::find_if(words_, is_option); unknown != words_.end())
    throw Error("unknown option " + unknown->substr(0, unknown->find('=')));
  if (end != arguments.end()) words_.insert(words_.end(), end + 1, arguments.end());
  for (const CLI::Option* option : parser.get_options())
    if (option->count() > 0) options_[option->get_name()] = option->results();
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
