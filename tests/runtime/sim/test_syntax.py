"""PTX that compilers seldom write, but that ptxas takes. Each runs on the GPU too."""

import random

import numpy as np
import pytest

HEADER = ".version 9.0\n.target sm_90a\n.address_size 64\n"


def kernel(body, top="", parameters="", directives="", header=HEADER):
    """The body leaves its result in r0."""
    return f"""{header}{top}
    .visible .entry k(.param .u64 out{parameters}) {directives} {{
      .reg .b32 r<4>; .reg .b64 d<2>; .reg .pred p; .reg .f32 f; .reg .f64 g;
      ld.param.u64 d0, [out]; mov.u32 r1, 1; mov.u32 r2, 2;
      {body}
      st.global.u32 [d0], r0;
    }}"""


def evaluate(run, expressions):
    stores = [
        f"mov.u64 d1, {text}; st.u64 [d0 + {i} * 8], d1;" for i, text in enumerate(expressions)
    ]
    ptx = kernel("\n".join([*stores, "ret;"]))
    return run(ptx, "k", np.zeros(len(stores), np.int64), block=1)[0].tolist()


# The values are those that ptxas 13.0 gives an array that is initialized with these.
CONSTANTS = {
    "(5 % 7 - 6) < 0": 0,
    "((1 & 1) - 2) < 0": 1,
    "(~0) >> 60": 15,
    "(-8 & -1) >> 60": -1,
    "1 << 65": 2,
    "-8 >> 65": -4,
    "-8 >> 1U": -4,
    "0xffffffffffffffff >> 63": 1,
    "(1 ? -1 : 0U) < 0": 1,
    "0 ? 1 : 0 ? 2 : 3": 3,
    "-7 % 3": 0,
    "-7 / 2": -3,
    "-7 / 2U": 2**63 - 4,
    "(.s64)0xffffffffffffffff < 0": 1,
    "(.u64)-1 < 0": 0,
    "(!0U - 2) < 0": 1,
    "-1 < 1U": 0,
    "1 || 0 && 0": 1,
    "1.5 == 1.5": 1,
}


def test_constants_have_the_assemblers_types(run):
    assert dict(zip(CONSTANTS, evaluate(run, CONSTANTS), strict=True)) == CONSTANTS


def test_operators_bind_as_in_c(run):
    """Python's arithmetic and bitwise operators bind in the same way."""
    draw = random.Random(1)

    def expression(depth):
        if depth == 0:
            return draw.choice(["", "", "-", "+"]) + str(draw.randrange(10))
        if draw.random() < 0.2:
            return f"({expression(depth - 1)} {draw.choice(['<<', '>>'])} {draw.randrange(4)})"
        text = f"{expression(depth - 1)} {draw.choice('+-*&|^')} {expression(depth - 1)}"
        return f"({text})" if draw.random() < 0.3 else text

    expressions = [expression(3) for _ in range(300)]
    assert evaluate(run, expressions) == [eval(text) for text in expressions]


TABLE = ".global .u32 t[][2] = {{5, 6}, {7, 1 << 3}};"
TWICE = ".func (.reg .u32 y) twice(.reg .u32 x) { add.u32 y, x, x; ret; }"
SWAP = ".func (.reg .v2 .u32 y) swap(.reg .v2 .u32 x) { mov.v2.u32 y, {x.y, x.x}; ret; }"
FORMS = {
    "comparisons": (kernel("mov.u32 r0, (2 <= 2) + (3 >= 4) + (1 != 2) + (2 > 1 == 1);"), 3),
    "reals": (kernel("mov.f64 g, (1.0 + .5) / 0.25 * -2. - 1e0; cvt.rzi.s32.f64 r0, g;"), -13),
    "a float in brackets": (kernel("mov.f32 f, (0f40400000); cvt.rzi.s32.f32 r0, f;"), 3),
    "a table of truth": (kernel("lop3.b32 r0, 12, 10, 1, (0xF0 & 0xCC) ^ 0xAA;"), 9),
    "a tested table": (
        kernel(
            "setp.eq.u32 p, r1, 1; lop3.and.b32 r3|p, 12, 3, 0, 0xC0, p; selp.u32 r0, 1, 2, p;"
            "lop3.or.b32 r3|p, 12, 4, 0, 0xC0, p; @p add.u32 r0, r0, r3;"
        ),
        6,
    ),
    "two bits each": (kernel("cvt.pack.sat.s2.s32.b32 r0, -5, 9, r1;"), 0b1_10_01),
    "an offset": (kernel("ld.global.u32 r0, [t + 1 << 2 | 8];", TABLE), 8),
    "a register's offset": (kernel("xor.b32 r0, r1 + 4, 2;"), 7),
    "an element": (kernel("ld.global.u32 r0, t[2];", TABLE), 7),
    "an element by a register": (kernel("ld.global.u32 r0, t[r1 + 2];", TABLE), 8),
    "an element's address": (kernel("mov.u64 d1, t[r1]; ld.global.u32 r0, [d1];", TABLE), 6),
    "masks": (
        kernel("ld.u32 r0, [m];", ".global .align 4 .u8 m[4] = {0xFF00(0x1234), 0xFF(256 + 2)};"),
        0x212,
    ),
    "a family of variables": (
        kernel(".shared .u32 s<2>; st.u32 [s0], 3; st.u32 [s1], 4; ld.u32 r0, [s0];"),
        3,
    ),
    "data in a function": (
        kernel(
            ".const .u32 t = 3; { .global .u32 t = 4; ld.u32 r1, [t]; } ld.const.u32 r0, [t];"
            "mad.lo.u32 r0, r0, 10, r1;"
        ),
        34,
    ),
    "alignment first": (kernel("ld.u32 r0, [a];", ".align 16 .global .u32 a = WARP_SZ;"), 32),
    "a vector register": (
        kernel(
            ".reg .v4 .u32 v; ld.global.v4.u32 v, [t]; sub.u32 r0, v.a, v.x;", ".align 16 " + TABLE
        ),
        3,
    ),
    "a vector move": (kernel("mov.v2.u32 {r1, r2}, {r2, r1}; sub.u32 r0, r1, r2;"), 1),
    "a vector argument": (
        kernel(
            ".reg .v2 .u32 v<2>; mov.v2.u32 v0, {3, 4}; call (v1), swap, (v0);mov.u32 r0, v1.x;",
            SWAP,
        ),
        4,
    ),
    "a special vector": (kernel("mov.v4.u32 {r1, r0, r2, r3}, %ntid; add.u32 r0, r0, r3;"), 1),
    "blanks before modifiers": (kernel("mov .u32 r0, %ntid .x;"), 1),
    "an alias": (
        kernel(
            "call (r0), same, (21);",
            TWICE + ".func (.reg .u32 y) same(.reg .u32 x); .alias same, twice;",
        ),
        42,
    ),
    "a family of labels": (
        kernel("T: .branchtargets L<2>; mov.u32 r0, 5; brx.idx r1, T; L0: mov.u32 r0, 6; L1:"),
        5,
    ),
    "line markers": (kernel('\n#line 3 "a.cu"\nmov.u32 r0, 1;', '# 1 "a.cu"\n'), 1),
    "a virtual target": (
        kernel("mov.u32 r0, 1;", header=HEADER.replace("sm_90a", "compute_80")),
        1,
    ),
    "an unused texture": (kernel("mov.u32 r0, 1;", ".global .texref t;"), 1),
    "directives": (kernel("mov.u32 r0, 1;", directives=".maxntid WARP_SZ .local_maxnreg 32"), 1),
    "a grid of clusters": (
        kernel(
            "mov.u32 r0, %nctaid.x;",
            directives=".blocksareclusters .reqntid 1 .reqnctapercluster 2",
        ),
        2,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_rare_form(run, name):
    ptx, expected = FORMS[name]
    assert run(ptx, "k", np.zeros(1, np.int32), block=1)[0] == expected


def test_a_hidden_parameter_is_passed_like_any_other(simulate):
    """Not so on a GPU, where the driver leaves it out of a launch's parameters."""
    ptx = kernel("ld.param.u32 r0, [more];", parameters=", .hidden .param .u32 more")
    assert simulate(ptx, "k", np.zeros(1, np.int32), 7, block=1)[0] == 7


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("mov.u32 r0, 1 / (2 - 2);", "divided by zero"),
        ("mov.f32 f, 1.0 + 1;", "'+' does not take constants of these types"),
        ("mov.u32 r0, " + "-" * 100_000 + "1;", "nest more than 64 deep"),
        ("mov.u32 r0, " + "0 ? 0 : " * 100_000 + "1;", "nest more than 64 deep"),
        (".shared .u32 s<4000000000>;", "at most 262144 names"),
        ("ld.u32 r0, r1[2];", "'r1' is not an array"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_wrong_form(simulate, body, cause):
    assert cause in simulate(kernel(body), "k", np.zeros(1, np.int32), status=2)
