"""Seeded operands for test_instructions.py. They depend on no library's random numbers."""

import zlib

import numpy as np

# Bits of exponent and of fraction.
FORMATS = {
    "e4m3": (4, 3),
    "e5m2": (5, 2),
    "f16": (5, 10),
    "bf16": (8, 7),
    "f32": (8, 23),
    "f64": (11, 52),
}


def words(seed, count):
    x = np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(seed.encode()) << 32)
    for factor in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        x *= np.uint64(factor)
        x ^= x >> np.uint64(29)
    return x


def pick(seed, count, choices):
    return np.array(choices, np.uint64)[words(seed, count) % np.uint64(len(choices))]


def mix(seed, *columns):
    return np.choose(pick(seed, len(columns[0]), range(len(columns))).astype(int), columns)


def floats(seed, count, name, style):
    """With style "tiny", whole numbers whose sums are exact. With "mild", values near 1."""
    exponent, fraction = FORMATS[name]
    bias, one, sign = 2 ** (exponent - 1) - 1, 1 << fraction, 1 << exponent + fraction
    infinity, signs = sign - one, pick(seed + "sign", count, [0, sign])
    if style == "tiny":
        return signs | pick(
            seed, count, [0, bias * one, bias * one + one, (2 * bias + 3) * one // 2]
        )
    bits = words(seed, count)

    def near_one(reach):
        exponents = range(max(bias - reach, 0), min(bias + reach, 2 * bias + 1))
        return pick(seed + "near", count, [e * one for e in exponents]) | bits % np.uint64(one)

    if style == "mild":
        return signs | near_one(2)
    edges = [0, 1, one - 1, one, bias * one, bias * one - one, infinity - 1, infinity, sign - 1]
    ties = near_one(9) & ~pick(seed + "ties", count, [2**i - 1 for i in range(fraction)])
    anything = bits % np.uint64(sign)
    return signs | mix(
        seed + "mix", pick(seed, count, edges), anything, near_one(66), ties, near_one(2)
    )


def integers(seed, count, bits):
    top, anything = 1 << bits - 1, words(seed, count)
    edges = pick(seed + "edge", count, [0, 1, 2, top - 1, top, top + 1, 2 * top - 1])
    short = anything >> pick(seed + "short", count, range(64 - bits, 64))
    return mix(seed + "mix", edges, anything, short, ~short) & np.uint64(2 * top - 1)


def element_bits(name):
    return sum(FORMATS[name]) + 1 if name in FORMATS else int(name[1:])


SPECIAL = {
    "pred": range(2),
    "count": range(70),
    "lane": range(32),
    "few": range(3),
    "odd": [3, 7, 1001, 2**15 - 1, 2**31 - 1, 2**32 - 1, 2**32 - 5],
    "clamp": [0, 31, 0x1000, 0x101F, 0x1800, 0x181F],
    "sparse": [4, 8, 9, 12, 13, 14],
    "halves": [4, 14],
}


def width_of(kind):
    """A kind is such as f32, i16, bf16x2, tiny:e4m3x4, or a key of SPECIAL."""
    name, _, repeats = kind.rpartition(":")[2].partition("x")
    return 32 if name in SPECIAL else element_bits(name) * int(repeats or 1)


def operands(kind, seed, count):
    style, _, packed = kind.rpartition(":")
    name, _, repeats = packed.partition("x")
    if repeats:
        step = np.uint64(width_of(kind) // int(repeats))
        parts = (operands(f"{style}:{name}", f"{seed}/{i}", count) for i in range(int(repeats)))
        return sum(part << step * np.uint64(i) for i, part in enumerate(parts))
    if name in SPECIAL:
        return pick(seed, count, SPECIAL[name])
    if name in FORMATS:
        return floats(seed, count, name, style)
    return integers(seed, count, element_bits(name))
