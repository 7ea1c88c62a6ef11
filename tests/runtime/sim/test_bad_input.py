"""What `kiln sim` refuses, and how it stops a kernel that goes wrong by itself."""

import shutil
import subprocess

import numpy as np
import pytest

X = np.zeros(32, np.int32)


def kernel(body, target="sm_90a", directives=""):
    """The body is on line 6."""
    return f""".version 8.8
.target {target}
.address_size 64
.entry k(.param .u64 buffer, .param .u32 count) {directives} {{
  .reg .b16 h; .reg .b32 r, s; .reg .b64 d; .reg .b128 q; .reg .pred p; .shared .b64 m[4];
  {body}
}}"""


@pytest.mark.parametrize(
    ("ptx", "cause"),
    [
        (kernel("frobnicate.u32 r, r;"), "line 6: unknown instruction 'frobnicate.u32'"),
        (kernel("add.fast.u32 r, r, r;"), "line 6: add.fast.u32: unknown modifier '.fast'"),
        (kernel("add.u32 r, r;"), "line 6: add.u32: takes 3 operands, not 2"),
        (kernel("add.u32 r, r, nobody;"), "line 6: add.u32: 'nobody' is not declared"),
        (kernel("add.u32 r, r, 0x;"), "line 6: '0x' is not a number"),
        (kernel("bra nowhere;"), "line 6: bra: there is no label 'nowhere'"),
        (kernel("add.u32 r, r r;"), "line 6: expected ';', but found 'r'"),
        (kernel("ret; /*"), "line 6: a comment is not closed"),
        (kernel("{" * 100_000), "line 6: brackets nest more than 64 deep"),
        (kernel(".local .b8 huge[999999]; mov.u64 d, huge;"), "at most 512 KiB"),
        (kernel("ret;")[:-1], "the file ends"),
        (kernel("ret;").replace(".target sm_90a", ""), "has no .target"),
        (kernel("ret;", "sm_999"), "line 2: code for sm_999 does not run"),
        ("", "expected '.version'"),
        ("\x7fELF", "is not PTX text"),
    ],
    ids=lambda text: text[-24:].encode("unicode_escape").decode(),
)
def test_malformed_ptx(simulate, ptx, cause):
    message = simulate(ptx, "k", X, 1, status=2)
    assert cause in message
    assert len(message.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "launch", "cause"),
    [
        (["other", X, 1], {}, "no entry 'other'; it has k"),
        (["k", X], {}, "k takes 2 arguments (.u64, .u32), not 1"),
        (["k", X, X], {}, "argument 2"),
        (["k", X, 1.5], {}, "its parameter is an integer"),
        (["k", X, 2**32], {}, "does not fit in 4 bytes"),
        (["k", "absent.npy", 1], {}, "absent.npy"),
        (["k", X, 1], {"block": 1025}, "from 1 to 1024 threads"),
        (["k", X, 1], {"block": 128}, "at most 64 threads"),
        (["k", X, 1], {"grid": 0}, "positive numbers"),
        (["k", X, 1], {"grid": "1,65536"}, "65535 along y"),
        (["k", X, 1], {"grid": 3, "options": ["--cluster", 2]}, "whole number of clusters"),
        (["k", X, 1], {"grid": 32, "options": ["--cluster", 32]}, "from 1 to 16 blocks"),
        (["k", X, 1], {"options": ["--shared", 232449]}, "gives a block 232448"),
        (["k", X, 1], {"grid": 9999, "options": ["--cooperative"]}, "must be resident"),
        (["k", X, 1], {"options": ["--target", "sm_80"]}, "does not run on the simulated sm_80"),
    ],
)
def test_wrong_launch(simulate, arguments, launch, cause):
    ptx = kernel("ret;", directives=".maxntid 64")
    assert cause in simulate(ptx, *arguments, status=2, **launch)


def test_a_cpp_entry_goes_by_its_plain_name_and_takes_any_64_bits(simulate):
    ptx = """.version 8.8
    .target sm_90a
    .entry _Z4keepPmm(.param .u64 to, .param .u64 value) { .reg .b64 a, b;
      ld.param.u64 a, [to]; ld.param.u64 b, [value]; st.global.u64 [a], b; }"""
    for word, value in (2**64 - 2, 2**64 - 2), ("0xff", 255):
        assert simulate(ptx, "keep", np.zeros(1, np.uint64), word)[0] == value
    overloaded = ptx + ".entry _Z4keepv() { ret; }"
    assert "it has _Z4keepPmm, _Z4keepv" in simulate(overloaded, "keep", status=2)


def test_an_endless_loop_stops_at_the_step_limit(simulate):
    ptx = kernel(
        "ld.param.u32 r, [count]; again: sub.u32 r, r, 1; setp.ne.u32 p, r, 0; @p bra again;"
    )
    simulate(ptx, "k", X, 10_000)
    for count, options, limit in (10_000, ["--step-limit", 9000], 9000), (0, [], 10_000_000):
        report = simulate(ptx, "k", X, count, options=options, status=3)
        assert report.startswith("deadlock")
        assert f"step limit of {limit} " in report
        assert "PTX line 6" in report


def test_an_endless_loop_of_atomics_in_a_large_block_stops_soon(simulate):
    ptx = kernel("ld.param.u64 d, [buffer]; again: red.global.add.u32 [d], 1; bra again;")
    assert "step limit" in simulate(ptx, "k", X, 0, block=256, status=3)


def test_a_spin_is_a_deadlock_that_names_what_it_polls(simulate):
    spin = "again: ld.volatile.global.u32 r, [d + 12]; setp.eq.u32 p, r, 0; @p bra again;"
    report = simulate(kernel("ld.param.u64 d, [buffer];" + spin), "k", X, 0, grid=9, status=3)
    assert report.startswith("deadlock")
    assert "spins on in0.npy[3]" in report


LAPS = """
  mov.u32 r, %tid.x; setp.eq.u32 p, r, 0; @p mbarrier.init.shared.b64 [m], 1; bar.sync 0;
  @p mbarrier.arrive.shared.b64 _, [m];
  {{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [m], 0; @!done bra again; }}
  {}
  @p mbarrier.arrive.shared.b64 _, [m];
"""


def test_a_lane_that_waits_can_be_lapped_by_its_own_warp(simulate):
    strict = {"options": ["--strict"]}
    report = simulate(kernel(LAPS.format("")), "k", X, 0, status=3, **strict)
    assert "can end before a waiter has seen the phase before it" in report
    assert "thread 1 " in report
    simulate(kernel(LAPS.format("")), "k", X, 0)
    for meeting in ["bar.warp.sync -1;", "elect.sync s|p, -1;", "shfl.sync.up.b32 s, r, 1, 0, -1;"]:
        simulate(kernel(LAPS.format(meeting)), "k", X, 0, **strict)


def test_endless_recursion_overflows_the_stack(simulate):
    ptx = kernel("call f;").replace(".entry", ".func f() { call f; } .entry")
    assert "stack grows past 512 KiB" in simulate(ptx, "k", X, 0, status=3)


def test_a_trap_is_a_failure_with_its_line(simulate):
    assert "PTX line 6" in simulate(kernel("trap;"), "k", X, 0, status=1)


SPECIFIC = [
    "elect.sync r|p, -1;",
    "mbarrier.try_wait.parity.shared.b64 p, [m], 0;",
    "mov.u32 r, %cluster_ctarank;",
    "add.bf16x2 r, r, r;",
    "cvt.rn.bf16.s32 h, r;",
    "cvt.rn.tf32.f32 r, r;",
    "cvt.rn.satfinite.e4m3x2.f32 h, r, r;",
    "cvt.rn.satfinite.e2m3x2.f32 h, r, r;",
    "fma.rn.f32x2 d, d, d, d;",
    "max.f32 r, r, r, r;",
    "redux.sync.max.f32 r, r, -1;",
    "ld.global.v4.b64 {d, d, d, d}, [d];",
    "st.bulk.weak.shared::cta [r], d, 0;",
    "griddepcontrol.wait;",
    "setmaxnreg.dec.sync.aligned.u32 40;",
    "stmatrix.sync.aligned.m8n8.x1.shared.b16 [m], {r};",
    "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {r, s}, [m];",
    "tensormap.replace.tile.rank.global.b1024.b32 [d], 1;",
    "cp.async.bulk.commit_group;",
    "wgmma.fence.sync.aligned;",
    "tcgen05.fence::after_thread_sync;",
    "tcgen05.mma.cta_group::1.kind::i8 [r], d, d, r, p;",
    "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, q;",
    "mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16 {r, s}, {r, r, r, r}, {r, r}, {r, s};",
    "mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f16.e2m1.e3m2.f16"
    " {r, s}, {r, r, r, r}, {r, r}, {r, s};",
]


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(
    "target",
    ["sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100a", "sm_100f", "sm_103a", "sm_120a"],
)
def test_a_target_has_the_instructions_that_ptxas_gives_it(simulate, tmp_path, target):
    for instruction in SPECIFIC:
        ptx = kernel("ret; " + instruction, target)
        (tmp_path / "probe.ptx").write_text(ptx)
        command = ["ptxas", "-arch", target, "probe.ptx"]
        if subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 0:
            simulate(ptx, "k", X, 0)
        else:
            assert f"but the target is {target}" in simulate(ptx, "k", X, 0, status=2)
