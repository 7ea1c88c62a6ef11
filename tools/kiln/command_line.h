#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::cli {

struct Option {
  enum class Takes { nothing, one, several };

  std::string_view name;
  Takes takes = Takes::one;
};

/// What follows a subcommand's name. Options may stand anywhere before a `--`.
class CommandLine {
 public:
  CommandLine(std::span<const std::string> arguments, std::span<const Option> options);

  /// Everything that is not an option.
  const std::vector<std::string>& words() const { return words_; }
  bool has(const std::string& option) const { return options_.contains(option); }
  /// The last value given.
  std::optional<std::string> value(const std::string& option) const;
  std::vector<std::string> values(const std::string& option) const;
  /// These two refuse a value outside [lowest, highest].
  int64_t integer(const std::string& option, int64_t fallback, int64_t lowest,
                  int64_t highest) const;
  double real(const std::string& option, double fallback, double lowest, double highest) const;

 private:
  std::vector<std::string> words_;
  std::map<std::string, std::vector<std::string>> options_;
};

struct Command {
  std::string_view name;
  std::string_view usage;  ///< What follows the name.
  std::string_view help;   ///< A one-line summary, then any further lines.
  std::vector<Option> options;
  int (*run)(const CommandLine&);  ///< Gives the exit status, or throws `Error`.
};

/// The whole of `text` as a number.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);
/// Whether `word` is KEY=VALUE.
bool is_setting(std::string_view word);

}  // namespace kiln::cli
