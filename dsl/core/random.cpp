#include "dsl/core/random.h"

#include <numbers>

#include "dsl/core/math.h"

namespace kiln {

std::array<Value, 4> philox(const Operand& seed, const Operand& counter) {
  // The constants of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
  constexpr uint32_t multipliers[] = {0xD2511F53, 0xCD9E8D57},
                     key_steps[] = {0x9E3779B9, 0xBB67AE85};
  const Value key = cast(seed, u64), count = cast(counter, u64);
  std::array<Value, 2> keys{cast(key, u32), cast(key >> 32, u32)};
  std::array<Value, 4> words{cast(count, u32), cast(count >> 32, u32), cast(0, u32), cast(0, u32)};
  for (int round = 0; round < 10; ++round) {
    const Value low = cast(words[0], u64) * multipliers[0],
                high = cast(words[2], u64) * multipliers[1];
    words = {cast(high >> 32, u32) ^ words[1] ^ keys[0], cast(high, u32),
             cast(low >> 32, u32) ^ words[3] ^ keys[1], cast(low, u32)};
    keys = {keys[0] + key_steps[0], keys[1] + key_steps[1]};
  }
  return words;
}

Value uniform_from_bits(const Operand& bits) { return cast(cast(bits, u32) >> 8, f32) * 0x1p-24; }

Value random_uniform(const Operand& seed, const Operand& counter) {
  return uniform_from_bits(philox(seed, counter)[0]);
}

Value random_normal(const Operand& seed, const Operand& counter) {
  const std::array<Value, 4> words = philox(seed, counter);
  const Value radius = sqrt(-2 * log(1 - uniform_from_bits(words[0])));
  return radius * cos(2 * std::numbers::pi * uniform_from_bits(words[1]));
}

}  // namespace kiln
