#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace kiln::sim {

/// One lane of a register. Bits above the width of its type are ignored by whoever reads it.
using Word = uint64_t;
/// A set of a warp's lanes.
using Lanes = uint32_t;

inline constexpr int warp_size = 32;
inline constexpr Lanes all_lanes = ~Lanes{0};

constexpr Lanes lane_bit(int lane) { return Lanes{1} << lane; }
constexpr int first_lane(Lanes lanes) { return std::countr_zero(lanes); }
constexpr Word low_bits(int count) { return count >= 64 ? ~Word{0} : (Word{1} << count) - 1; }
constexpr int64_t sign_extend(Word value, int bits) {
  return static_cast<int64_t>(value << (64 - bits)) >> (64 - bits);
}
constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// The set bits of a mask, as a range: `for (int lane : each(lanes))`.
struct SetBits {
  uint32_t rest;

  SetBits begin() const { return *this; }
  SetBits end() const { return {0}; }
  int operator*() const { return std::countr_zero(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const SetBits&) const = default;
};
constexpr SetBits each(uint32_t bits) { return {bits}; }

// clang-format off
enum class Type : uint8_t {
  none, pred, b1, b8, b16, b32, b64, b128,
  u4, u8, u16, u32, u64, u16x2,
  s4, s8, s16, s32, s64, s16x2,
  e2m1, e2m3, e3m2, ue8m0, ue4m3, e4m3, e5m2, f16, bf16, tf32, f32, f64,
  e2m1x2, e2m3x2, e3m2x2, ue8m0x2, e4m3x2, e5m2x2, f16x2, bf16x2, f32x2,
};

inline constexpr std::array<std::string_view, 41> type_names = {
  "", "pred", "b1", "b8", "b16", "b32", "b64", "b128",
  "u4", "u8", "u16", "u32", "u64", "u16x2",
  "s4", "s8", "s16", "s32", "s64", "s16x2",
  "e2m1", "e2m3", "e3m2", "ue8m0", "ue4m3", "e4m3", "e5m2", "f16", "bf16", "tf32", "f32", "f64",
  "e2m1x2", "e2m3x2", "e3m2x2", "ue8m0x2", "e4m3x2", "e5m2x2", "f16x2", "bf16x2", "f32x2",
};

/// A 6-bit float takes a byte.
inline constexpr std::array<uint8_t, 41> type_bits = {
  0, 1, 1, 8, 16, 32, 64, 128,
  4, 8, 16, 32, 64, 32,
  4, 8, 16, 32, 64, 32,
  4, 8, 8, 8, 8, 8, 8, 16, 16, 32, 32, 64,
  8, 16, 16, 16, 16, 16, 32, 32, 64,
};
// clang-format on

constexpr int bits_of(Type type) { return type_bits[static_cast<int>(type)]; }
constexpr int bytes_of(Type type) { return bits_of(type) / 8; }
constexpr bool is_signed(Type type) { return type >= Type::s4 && type <= Type::s16x2; }
constexpr bool is_float(Type type) { return type >= Type::e2m1; }

/// The type of each half of a pair; any other type is its own element.
constexpr Type element_of(Type type) {
  switch (type) {
    case Type::u16x2: return Type::u16;
    case Type::s16x2: return Type::s16;
    case Type::e2m1x2: return Type::e2m1;
    case Type::e2m3x2: return Type::e2m3;
    case Type::e3m2x2: return Type::e3m2;
    case Type::ue8m0x2: return Type::ue8m0;
    case Type::e4m3x2: return Type::e4m3;
    case Type::e5m2x2: return Type::e5m2;
    case Type::f16x2: return Type::f16;
    case Type::bf16x2: return Type::bf16;
    case Type::f32x2: return Type::f32;
    default: return type;
  }
}
constexpr bool is_pair(Type type) { return element_of(type) != type; }

constexpr Type type_named(std::string_view name) {
  for (size_t i = 1; i < type_names.size(); ++i)
    if (type_names[i] == name) return static_cast<Type>(i);
  return Type::none;
}

/// Widens a value of `type` to 64 bits, with its sign if it has one.
constexpr Word extend(Type type, Word value) {
  return is_signed(type) ? sign_extend(value, bits_of(type)) : value & low_bits(bits_of(type));
}

/// `shared` is the block's own memory, `cluster` that of any block in its cluster.
enum class Space : uint8_t { generic, global, shared, cluster, local, constant, param };
enum class Scope : uint8_t { block, cluster, device };
enum class Order : uint8_t { weak, relaxed, acquire, release, acquire_release };
enum class Round : uint8_t { nearest, zero, down, up, away };

constexpr bool acquires(Order order) {
  return order == Order::acquire || order == Order::acquire_release;
}
constexpr bool releases(Order order) { return order >= Order::release; }

// Global addresses are the host's. Each other space has a window of generic addresses, picked by
// a top byte that no host pointer has.
inline constexpr int window_shift = 56;
constexpr Word window_of(Space space) {
  if (space == Space::generic || space == Space::global) return 0;
  return Word{static_cast<uint8_t>(space == Space::shared ? Space::cluster : space)}
         << window_shift;
}

// As on Hopper, a shared address holds its block's rank, and the first KiB is reserved.
inline constexpr int rank_shift = 24;
inline constexpr uint32_t shared_start = 1024;
constexpr Word in_block(Word address, uint32_t rank) {
  return (address & low_bits(rank_shift)) | rank << rank_shift;
}
/// Cooperative groups keep their scratch from here to `shared_start`. It begins as zeros.
inline constexpr uint32_t reserved_scratch = 64;

inline constexpr uint32_t tensor_lanes = 128, tensor_columns = 512;

/// Where a byte of shared memory lies under a swizzle of `width` bytes, or 0 for none.
constexpr uint32_t swizzled(uint32_t address, uint32_t width) {
  return width == 0 ? address : address ^ ((address >> 3) & (width - 16));
}

}  // namespace kiln::sim
