#pragma once

#include <algorithm>

#include "runtime/sim/machine/machine.h"

namespace kiln::sim {

/// An instruction's inputs in one lane. Those that it lacks hold anything.
struct Arguments {
  const Instruction& in;
  Word a, b, c, d;
};

/// The handler that sets one output to `F(Arguments)` in each lane.
template <class F>
Handler lanewise(F /*function*/) {
  return [](Warp& warp, const Instruction& instruction, Lanes lanes) {
    const Instruction in = instruction;  // A copy, which stores to registers cannot alias.
    const Word *a = warp.row(in, 1), *b = warp.row(in, 2), *c = warp.row(in, 3),
               *d = warp.row(in, 4);
    Word* out = warp.row(in, 0);
    if (lanes == all_lanes) {
      std::array<Word, warp_size> results;
      for (int i = 0; i < warp_size; ++i) results[i] = F{}({in, a[i], b[i], c[i], d[i]});
      std::copy(results.begin(), results.end(), out);
    } else {
      for (const int i : each(lanes)) out[i] = F{}({in, a[i], b[i], c[i], d[i]});
    }
    return Step::next;
  };
}

/// The same for a function that is too long to gain from being inlined and vectorised.
template <Word (*function)(const Arguments&)>
Step each_lane(Warp& warp, const Instruction& in, Lanes lanes) {
  const Word *a = warp.row(in, 1), *b = warp.row(in, 2), *c = warp.row(in, 3), *d = warp.row(in, 4);
  Word* out = warp.row(in, 0);
  for (const int i : each(lanes)) out[i] = function({in, a[i], b[i], c[i], d[i]});
  return Step::next;
}

inline Word shift_left(Word value, uint32_t amount) { return amount < 64 ? value << amount : 0; }

inline Word shift_right(Type type, Word value, uint32_t amount) {
  if (is_signed(type)) return sign_extend(value, bits_of(type)) >> std::min(amount, 63U);
  return amount < 64 ? (value & low_bits(bits_of(type))) >> amount : 0;
}

Word permute_bytes(uint32_t a, uint32_t b, uint32_t selector, int mode);

struct ShuffleSource {
  int lane;
  bool in_range;
};
ShuffleSource shuffle_source(int mode, int lane, uint32_t b, uint32_t c);

}  // namespace kiln::sim
