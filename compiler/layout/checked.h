#pragma once

#include <cstdint>

#include "../../runtime/error.h"

namespace kiln::detail {

[[noreturn]] inline void refuse_overflow() { throw Error("layout arithmetic overflows 64 bits"); }

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) refuse_overflow();
  return sum;
}

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) refuse_overflow();
  return product;
}

}  // namespace kiln::detail
