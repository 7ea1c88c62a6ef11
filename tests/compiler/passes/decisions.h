#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "compiler/inspect.h"
#include "dsl/kiln.h"

namespace kiln {

/// What `kiln compile --explain` would print.
inline std::string decisions_of(const Kernel& kernel, const Call& call,
                                const std::string& target = "sm_90a") {
  std::string text;
  for (const std::string& line : detail::explain_decisions(kernel.ir(target, call)))
    text += line + "\n";
  return text;
}

/// Many random schedules break a rule, so this draws until `compile` takes one. The others must be
/// refused with a message that matches `refusal`.
template <class Draw, class Compile, class Matcher = Catch::Matchers::StringContainsMatcher>
Configuration draw_schedule(
    const Kernel& kernel, const Draw& draw, const Compile& compile,
    const Matcher& refusal = Catch::Matchers::ContainsSubstring("cannot hold")) {
  for (int draws = 0;; ++draws) {
    REQUIRE(draws < 100);
    Configuration choices = draw();
    try {
      compile(kernel.with(choices));
      return choices;
    } catch (const Error& error) {
      REQUIRE_THAT(error.what(), refusal);
    }
  }
}

}  // namespace kiln
