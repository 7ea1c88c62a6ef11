"""Tensor-core forms that no compiler in these tests writes."""

import numpy as np
import pytest


def bit_product(a_operand):
    """Without a swizzle, each matrix is stored in pieces of 8 rows by 16 bytes."""
    return f""".version 8.0
    .target sm_90a
    .address_size 64
    .visible .entry k(.param .u64 tiles, .param .u64 fragments, .param .u64 out) {{
      .shared .align 128 .b8 s[4096];
      .reg .b32 t, at, v<8>, a<4>, c<8>; .reg .b64 g, place, left, right;
      mov.u32 t, %tid.x; mov.u32 at, s; mad.lo.u32 at, t, 32, at;
      ld.param.u64 g, [tiles]; mad.wide.u32 place, t, 32, g;
      ld.global.v4.u32 {{v0, v1, v2, v3}}, [place]; ld.global.v4.u32 {{v4, v5, v6, v7}}, [place+16];
      st.shared.v4.u32 [at], {{v0, v1, v2, v3}}; st.shared.v4.u32 [at+16], {{v4, v5, v6, v7}};
      ld.param.u64 g, [fragments]; mad.wide.u32 place, t, 16, g;
      ld.global.v4.u32 {{a0, a1, a2, a3}}, [place];
      fence.proxy.async; bar.sync 0;
      mov.u64 left, s; and.b64 left, left, 0x3FFFF; shr.u64 left, left, 4;
      or.b64 left, left, 8 << 16 | 16 << 32; add.u64 right, left, 2048 >> 4;
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n16k256.s32.b1.b1.and.popc
        {{c0, c1, c2, c3, c4, c5, c6, c7}}, {a_operand}, right, 0;
      wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
      ld.param.u64 g, [out]; mad.wide.u32 place, t, 32, g;
      st.global.v4.u32 [place], {{c0, c1, c2, c3}}; st.global.v4.u32 [place+16], {{c4, c5, c6, c7}};
    }}"""


@pytest.mark.parametrize("a_operand", ["left", "{a0, a1, a2, a3}"])
def test_wgmma_counts_the_bits_in_common(run, rng, a_operand):
    rows = rng.integers(0, 256, (128, 32), np.uint8)
    tiles = rows.reshape(16, 8, 2, 16).transpose(0, 2, 1, 3).copy()
    # [warp, lower half, row, right half, lane of the row], to the order of threads and registers.
    fragments = rows[:64].view(np.uint32).reshape(4, 2, 8, 2, 4).transpose(0, 2, 4, 3, 1).copy()
    out = np.zeros((4, 8, 4, 2, 2, 2), np.int32)
    out = run(bit_product(a_operand), "k", tiles, fragments, out, block=128)[2]
    bits = np.unpackbits(rows, axis=1).astype(int)
    assert np.array_equal(
        out.transpose(0, 4, 1, 3, 2, 5).reshape(64, 16), bits[:64] @ bits[64:80].T
    )


F32, S32, BF16, N_MAJOR_B = 1 << 4, 2 << 4, 1 << 7 | 1 << 10, 1 << 16


@pytest.mark.parametrize(
    ("kind", "blocks", "n", "fields", "cause"),
    [
        ("f16", 1, 24, F32, None),
        ("f16", 2, 16, F32, None),
        ("f16", 2, 24, F32, "no such N"),
        ("f16", 1, 16, BF16, "summed in f16"),
        ("i8", 1, 24, S32, None),
        ("i8", 1, 40, S32, "no such N"),
        ("i8", 2, 32, S32, None),
        ("i8", 2, 16, S32, "no such N"),
        ("i8", 2, 48, S32, "no such N"),
        ("i8", 1, 16, S32 | 1 << 13, "cannot be negated"),
        ("f8f6f4", 1, 16, F32 | N_MAJOR_B, None),
        ("f8f6f4", 1, 24, F32 | N_MAJOR_B, "no such N"),
        ("f8f6f4", 2, 16, F32 | N_MAJOR_B, "no such N"),
    ],
)
def test_tcgen05_has_the_shapes_of_the_isa(simulate, kind, blocks, n, fields, cause):
    """A is in tensor memory, with 128 rows in each block."""
    group, descriptor = f"cta_group::{blocks}", fields | n // 8 << 17 | 8 * blocks << 24
    ptx = f""".version 8.6
    .target sm_100a
    .address_size 64
    .visible .entry k() {{
      .shared .align 1024 .b8 s[8192]; .shared .b32 cells;
      .reg .b32 d, rank; .reg .b64 b; .reg .pred p;
      tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [cells], 128;
      barrier.cluster.arrive; barrier.cluster.wait;
      ld.shared.b32 d, [cells];
      mov.u64 b, s; and.b64 b, b, 0x3FFFF; shr.u64 b, b, 4;
      or.b64 b, b, 8 << 16 | 16 << 32 | 1 << 46;
      mov.u32 rank, %cluster_ctarank; or.b32 rank, rank, %tid.x; setp.eq.u32 p, rank, 0;
      @p tcgen05.mma.{group}.kind::{kind} [d], [d + 96], b, {descriptor}, 0;
      barrier.cluster.arrive; barrier.cluster.wait;
      tcgen05.dealloc.{group}.sync.aligned.b32 d, 128;
    }}"""
    options = ["--cluster", blocks, "--no-checks"]
    report = simulate(ptx, "k", grid=blocks, options=options, status=2 if cause else 0)
    assert cause is None or cause in report


@pytest.mark.parametrize(("rounding", "expected"), [("rn", 1), ("rz", 1), ("rp", 1 + 2**-52)])
def test_a_product_of_doubles_rounds_as_asked(run, rounding, expected):
    ptx = f""".version 8.0
    .target sm_90a
    .address_size 64
    .visible .entry k(.param .u64 out) {{
      .reg .b32 t; .reg .b64 place; .reg .f64 a, b, c, d; .reg .pred p;
      mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; selp.f64 a, 1e-30, 0.0, p; mov.f64 b, 1.0;
      mma.sync.aligned.m8n8k4.row.col.{rounding}.f64.f64.f64.f64 {{c, d}}, {{a}}, {{b}}, {{b, b}};
      ld.param.u64 place, [out]; @p st.global.f64 [place], c;
    }}"""
    assert run(ptx, "k", np.zeros(1))[0] == expected
