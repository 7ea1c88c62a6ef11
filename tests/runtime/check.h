#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "tests/runtime/support.h"

/// The statement throws a `kiln::Error` whose message holds `text`.
#define CHECK_ERROR(text, ...) \
  CHECK_THAT(kiln::test::error_of([&] { __VA_ARGS__; }), Catch::Matchers::ContainsSubstring(text))
