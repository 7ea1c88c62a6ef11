"""Each family of instructions on random operands: the simulator against a GPU, and against the
digests of what an H200 gave. With KILN_RECORD=1, a run on a GPU rewrites those."""

import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from instructions import FAMILIES
from operands import FORMATS, operands, width_of

BLOCKS, BLOCK, TILE_WORDS = 4, 128, 8192
THREADS = BLOCKS * BLOCK
RECORDED = Path(__file__).with_name("hopper")

PRELUDE = f"""
.version 8.7
.target sm_90a
.address_size 64
.entry run(.param .u64 inputs, .param .u64 results, .param .u64 words, .param .u64 scratch,
           .param .align 64 .b8 tensor[128]) .reqntid {BLOCK} {{
  .shared .align 1024 .b8 tile[{4 * TILE_WORDS}];
  .shared .align 16 .b8 cells[{16 * BLOCK}];
  .shared .b64 full;
  .reg .b64 in, out, own, base, map, wide, other;
  .reg .b32 t, id, word, cell, row, start, phase;
  .reg .pred first, done;
  mov.u32 t, %tid.x; mov.u32 id, %ctaid.x; mad.lo.u32 id, id, {BLOCK}, t;
  ld.param.u64 in, [inputs]; mad.wide.u32 in, id, 8, in;
  ld.param.u64 out, [results]; mad.wide.u32 out, id, 8, out;
  ld.param.u64 own, [scratch]; mad.wide.u32 own, id, 16, own;
  mov.b64 map, tensor; cvta.param.u64 map, map;
  mov.u32 cell, cells; mad.lo.u32 cell, t, 16, cell; st.shared.v4.b32 [cell], {{t, t, t, t}};
  mov.u32 start, tile; shr.u32 word, start, 4; cvt.u64.u32 base, word;
  mad.lo.u32 row, t, 208, start; mad.lo.u32 start, t, 16, start;
  ld.param.u64 wide, [words]; mad.wide.u32 wide, t, 16, wide;
  mov.u32 word, start; mov.u32 phase, {4 * TILE_WORDS // (16 * BLOCK)};
fill:
  cp.async.cg.shared.global [word], [wide], 16;
  add.u32 word, word, {16 * BLOCK}; add.u64 wide, wide, {16 * BLOCK};
  sub.u32 phase, phase, 1; setp.eq.u32 done, phase, 0; @!done bra fill;
  setp.eq.u32 first, t, 0; @first mbarrier.init.shared.b64 [full], 1;
  cp.async.wait_all; fence.proxy.async; bar.sync 0;
"""


class Program:
    """A kernel that runs a family's cases. Each input and each result has a row of its own."""

    def __init__(self, family):
        self.family, self.inputs, self.results = family, [], []
        self.ptx = PRELUDE + "".join(map(self.add, family.cases)) + "}\n"

    def add(self, case):
        before, after = [], []

        def register(match):
            use, kind = match.groups()
            name, is_predicate, bits = f"v{len(before)}", kind == "pred", width_of(kind)
            before.append(f".reg .{'pred' if is_predicate else f'b{bits}'} {name};")
            whole = "word" if is_predicate else name
            if use != ">":
                before[-1] += f"ld.global.b{bits} {whole}, [in + {8 * THREADS * len(self.inputs)}];"
                before[-1] += f"setp.ne.u32 {name}, word, 0;" * is_predicate
                self.inputs.append(operands(kind, case + name, THREADS))
            if use != "<":
                after.append(f"selp.u32 word, 1, 0, {name};" * is_predicate)
                after.append(
                    f"st.global.b{bits} [out + {8 * THREADS * len(self.results)}], {whole};"
                )
                self.results.append((case, kind.rpartition(":")[2]))
            return name

        text = re.sub(r"([<>=])([\w:]+)", register, case)
        return "\n".join(["{", *before, text + ";", *after, "}\n"])

    def run(self, runner):
        tile = operands(self.family.tile, "tile", TILE_WORDS).astype(np.uint32)
        results = runner(
            self.ptx,
            "run",
            np.array(self.inputs or [0], np.uint64),
            np.zeros((len(self.results), THREADS), np.uint64),
            tile,
            np.zeros((THREADS, 2), np.uint64),
            (operands("i32", "tensor", 4096).astype(np.uint32).reshape(64, 64), self.family.box),
            grid=BLOCKS,
            block=BLOCK,
        )[1]
        return [
            without_payloads(row, kind)
            for row, (_, kind) in zip(results, self.results, strict=True)
        ]

    def digests(self, rows):
        """A line for each opcode."""
        sums = {}
        for (case, _), row in zip(self.results, rows, strict=True):
            opcode = re.search(r"(\w+)\S* [^;]*[>=]", case)[1]
            sums[opcode] = zlib.crc32(row.tobytes(), sums.get(opcode, 0))
        return [f"{opcode} {digest:08x}" for opcode, digest in sums.items()]


def without_payloads(row, kind):
    """The ISA does not say which NaN an instruction gives."""
    name, _, repeats = kind.partition("x")
    if name not in FORMATS:
        return row
    exponent, fraction = FORMATS[name]
    for i in range(int(repeats or 1)):
        shift = i * (1 + exponent + fraction)
        magnitude = np.uint64((1 << exponent + fraction) - 1 << shift)
        is_nan = row & magnitude > np.uint64((1 << exponent) - 1 << fraction + shift)
        row = np.where(is_nan, row | magnitude | np.uint64(1 << exponent + fraction + shift), row)
    return row


def disagreements(program, ours, theirs):
    for (case, _), a, b in zip(program.results, ours, theirs, strict=True):
        wrong = a != b
        if program.family.bound:
            x, y = (row.astype(np.uint32).view(np.float32) for row in (a, b))
            wrong = ~(abs(x - y) <= program.family.bound * np.maximum(abs(y), 1))
        for i in np.flatnonzero(wrong)[:1]:
            yield f"{case}: thread {i} gets {a[i]:#x}, not {b[i]:#x}"


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gpu_agrees(simulate, gpu, name):
    program = Program(FAMILIES[name])
    ours, theirs = program.run(simulate), program.run(gpu)
    if os.environ.get("KILN_RECORD") and not program.family.bound:
        (RECORDED / f"{name}.txt").write_text("\n".join(program.digests(theirs)) + "\n")
    assert list(disagreements(program, ours, theirs)) == []


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name].bound])
def test_hopper_gave_the_same(simulate, name):
    program = Program(FAMILIES[name])
    recorded = (RECORDED / f"{name}.txt").read_text().splitlines()
    assert program.digests(program.run(simulate)) == recorded
