"""The instructions that test_instructions.py runs, by family.

`<kind` is a random input, `>kind` a result and `=kind` both; see operands.py. `[own]` and `[cell]`
are a thread's 16 bytes of global and shared memory, and `[row]` some 16 of its block's `tile`.
"""

from dataclasses import dataclass
from itertools import product

ROUNDINGS = "rn", "rz", "rm", "rp"
INTEGERS = [sign + str(bits) for sign in "us" for bits in (16, 32, 64)]


@dataclass
class Family:
    cases: list
    tile: str = "i32"  # What fills the tile.
    box: str = "8x32"  # Of the tensor map.
    bound: float = 0  # On the error, as a part of the result or of 1, if that is more.


def forms(mnemonic, *choices):
    return [mnemonic.format(*choice) for choice in product(*choices)]


def kind_of(name):
    if name == "tf32":
        return "f32"
    if name[0] in "bus" and name[1].isdigit():
        return "i16" if name[1:] == "8" else "i" + name[1:]
    return name


def plain(inputs, mnemonic, *choices):
    """Instructions whose operands all have the type that ends their names."""
    return [
        f"{name} >{kind}" + f", <{kind}" * inputs
        for name in forms(mnemonic, *choices)
        for kind in [kind_of(name.rpartition(".")[2])]
    ]


def vector(operand, count):
    return "{" + ", ".join([operand] * count) + "}"


def integer():
    yield from plain(2, "{}.{}", ["add", "sub", "min", "max", "mul.lo", "mul.hi"], INTEGERS)
    yield from plain(3, "{}.{}", ["mad.lo", "mad.hi", "sad"], INTEGERS)
    yield from plain(1, "{}.{}", ["neg", "abs"], INTEGERS[3:])
    yield from plain(2, "{}.s32", ["add.sat", "sub.sat", "min.relu", "max.relu"])
    yield from plain(2, "{}.{}16x2", ["add", "min", "max"], "us")
    yield from plain(2, "mul24.{}.{}32", ["lo", "hi"], "us")
    yield from plain(3, "mad24.{}.{}32", ["lo", "hi"], "us")
    yield from plain(3, "mad.hi.sat.s32")
    yield from plain(3, "{}.{}32.{}32", ["dp4a", "dp2a.lo", "dp2a.hi"], "us", "us")
    yield from forms("{}.{}32 >i32, <i32, <odd", ["div", "rem"], "us")
    yield from forms("or.b64 wide, <i64, 2; {}.{}64 >i64, <i64, wide", ["div", "rem"], "us")
    yield from forms("mad.wide.{}32 >i64, <i32, <i32, <i64", "us")
    yield from forms("mul.wide.{}16 >i32, <i16, <i16", "us")
    yield from forms("{0}.cc.u32 >i32, <i32, <i32; {0}c.u32 >i32, <i32, <i32", ["add", "sub"])
    yield "mad.lo.cc.u64 >i64, <i64, <i64, <i64; madc.hi.u64 >i64, <i64, <i64, <i64"


def bitwise():
    yield from plain(2, "{}.{}", ["and", "or", "xor"], ["pred", "b16", "b32", "b64"])
    yield from plain(1, "{}.b{}", ["not", "cnot", "brev"], [32, 64])
    yield from plain(3, "prmt.b32{}", [""])
    yield from forms(
        "prmt.b32.{} >i32, <i32, <i32, <i32", ["f4e", "b4e", "rc8", "ecl", "ecr", "rc16"]
    )
    yield from forms("{0}{1} >i{1}, <i{1}, <count", ["shl.b", "shr.u", "shr.s"], [16, 32, 64])
    yield from forms(
        "{0}{1} >i32, <i{1}", ["popc.b", "clz.b", "bfind.u", "bfind.shiftamt.s"], [32, 64]
    )
    yield from forms("bfe.{0}{1} >i{1}, <i{1}, <count, <count", "us", [32, 64])
    yield from forms("bfi.b{0} >i{0}, <i{0}, <i{0}, <count, <count", [32, 64])
    yield from forms("shf.{}.{}.b32 >i32, <i32, <i32, <count", "lr", ["wrap", "clamp"])
    yield from forms("szext.{}.{}32 >i32, <i32, <count", ["wrap", "clamp"], "us")
    yield from forms("bmsk.{}.b32 >i32, <count, <count", ["wrap", "clamp"])
    yield from forms("lop3.b32 >i32, <i32, <i32, <i32, {}", [0x1E, 0x96, 0xCA])
    yield from forms("fns.b32 >i32, <i32, <lane, {}", [-2, 0, 3])


def video():
    operations, types = ["vadd", "vsub", "vabsdiff", "vmin", "vmax"], ["u32.u32.u32", "s32.s32.u32"]
    yield from plain(3, "{}{}.{}", [*operations, "vavrg"], [2, 4], types)
    yield from forms(
        "{}{}.{}.{} >i32, <i32, <i32, <i32", operations[:3], [2, 4], types, ["sat", "add"]
    )
    yield from forms("{}.{}.sat >i32, <i32, <i32", operations, types)
    yield from forms("vsh{}.u32.u32.u32.{}.add >i32, <i32, <count, <i32", "lr", ["clamp", "wrap"])
    yield from forms("vset{}.s32.s32.{} >i32, <i32, <i32, <i32", [2, 4], ["lt", "ge"])


def floating():
    for inputs, names in (2, ["add", "sub", "mul"]), (3, ["fma"]):
        yield from plain(
            inputs, "{}.{}{}", names, ROUNDINGS, [".f32", ".ftz.f32", ".sat.f32", ".f64"]
        )
        yield from plain(inputs, "{}.rn{}.{}", names, ["", ".ftz", ".sat"], ["f16", "f16x2"])
        yield from plain(inputs, "{}.rn.{}", names, ["bf16", "bf16x2"])
    yield from plain(3, "fma.rn.relu.{}", ["f16", "bf16x2"])
    yield from plain(2, "div.{}.{}", ROUNDINGS, ["f32", "ftz.f32", "f64"])
    yield from plain(1, "{}.{}.{}", ["rcp", "sqrt"], ROUNDINGS, ["f32", "ftz.f32", "f64"])
    yield from plain(1, "{}.{}", ["neg", "abs"], ["f16", "f16x2", "bf16", "f32", "ftz.f32", "f64"])
    yield from plain(2, "{}.{}", ["min", "max"], ["ftz.f32", "f64"])
    options = ["", ".NaN", ".xorsign.abs"]
    yield from plain(2, "{}{}.{}", ["min", "max"], options, ["f16", "bf16x2", "f32"])
    yield from plain(2, "copysign.f{}", [32, 64])
    classes = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]
    yield from forms("testp.{0}.f{1} >pred, <f{1}", classes, [32, 64])


def comparison():
    ordered = ["eq", "ne", "lt", "le", "gt", "ge"]
    every = [*ordered, *(name + "u" for name in ordered), "num", "nan"]
    yield from forms("setp.{0}.{1}{2} >pred, <i{2}, <i{2}", ordered, "us", [16, 32, 64])
    yield from forms("setp.{0}.{1} >pred, <{1}, <{1}", every, ["f16", "bf16", "f32", "f64"])
    yield from forms("setp.lt.{}.ftz.f32 >pred|>pred, <f32, <f32, !<pred", ["and", "or", "xor"])
    yield from forms("setp.{}.f16x2 >pred|>pred, <f16x2, <f16x2", ["lt", "geu"])
    yield from forms("set.gt.{}.f32 >i32, <f32, <f32", ["u32", "f32"])
    yield from forms("set.le.{}.f16x2 >i32, <f16x2, <f16x2", ["u32", "f16x2"])
    yield "selp.b64 >i64, <i64, <i64, <pred"
    yield from ["slct.b32.s32 >i32, <i32, <i32, <i32", "slct.b32.f32 >i32, <i32, <i32, <f32"]


def conversion():
    def convert(modifiers, targets, sources):
        for modifier, target, source in product(modifiers, targets, sources):
            yield f"cvt{modifier}.{target}.{source} >{kind_of(target)}, <{kind_of(source)}"

    roundings = ["." + name for name in ROUNDINGS]
    whole, reals = [name + "i" for name in roundings], ["f16", "bf16", "f32", "f64"]
    yield from convert([""], INTEGERS, [*INTEGERS, "s8", "u8"])
    yield from convert([".sat"], ["u8", "s8", "u16", "s16"], ["u32", "s32", "s64"])
    yield from convert(roundings, reals, INTEGERS)
    yield from convert(whole, INTEGERS, reals)
    yield from convert([".rzi", ".rpi.ftz"], ["u8", "s8", "s32"], ["f32"])
    for i, name in enumerate(reals):
        yield from convert(whole, [name], [name])
        yield from convert(roundings, [name], reals[max(i + 1, 2) :])
        yield from convert([""], reals[max(i + 1, 2) :], [name])
    yield from convert([".sat", ".ftz"], ["f32"], ["f32"])
    yield from convert([".rn.relu", ".rz.satfinite"], ["f16", "bf16"], ["f32"])
    yield from convert([".rna", ".rn", ".rz", ".rn.relu"], ["tf32"], ["f32"])
    yield from forms("cvt.{0}.{1}x2.f32 >{1}x2, <f32, <f32", ["rn", "rz", "rn.relu"], reals[:2])
    for name in "e4m3x2", "e5m2x2":
        yield from forms(f"cvt.rn.satfinite{{}}.{name}.f32 >i16, <f32, <f32", ["", ".relu"])
        yield f"cvt.rn.satfinite.{name}.f16x2 >i16, <f16x2"
        yield f"cvt.rn.f16x2.{name} >f16x2, <i16"
    yield from forms("cvt.pack.sat.{}.s32.b32 >i32, <i32, <i32, <i32", ["u8", "s8", "u4", "s4"])
    yield from forms("cvt.pack.sat.{}16.s32 >i32, <i32, <i32", "us")


def collective():
    yield from forms(
        "shfl.sync.{}.b32 >i32|>pred, <i32, <lane, <clamp, -1", ["up", "down", "bfly", "idx"]
    )
    yield from forms("vote.sync.{}.pred >pred, <pred, -1", ["all", "any", "uni"])
    yield from forms("redux.sync.{}.{}32 >i32, <i32, -1", ["add", "min", "max"], "us")
    yield from forms("redux.sync.{}.b32 >i32, <i32, -1", ["and", "or", "xor"])
    yield from forms("match.{}.sync.b32 >i32, <few, -1", ["any", "all"])
    yield from ["vote.sync.ballot.b32 >i32, <pred, -1", "elect.sync >i32|>pred, -1"]
    yield "bar.red.popc.u32 >i32, 0, <pred"
    yield "movmatrix.sync.aligned.m8n8.trans.b16 >i32, <i32"
    for count, order in product([1, 2, 4], ["", ".trans"]):
        form = f"matrix.sync.aligned.m8n8.x{count}{order}.shared.b16"
        yield f"ld{form} {vector('>i32', count)}, [row]"
        yield (
            f"st{form} [cell], {vector('<i32', count)}; bar.sync 0;"
            f"ld.shared.v4.b32 {vector('>i32', 4)}, [cell]; bar.sync 0"
        )


def atomic():
    names = forms("{}.{}", ["add", "min", "max"], ["u32", "s32", "u64"])
    names += ["min.s64", "inc.u32", "dec.u32", "add.f32", "add.f64"]
    names += forms("{}.b{}", ["and", "or", "xor", "exch"], [32, 64])
    names += forms("add.noftz.{}", ["f16", "f16x2", "bf16", "bf16x2"])
    for name, (space, place) in product(names, [("global", "[own]"), ("shared", "[cell]")]):
        kind = kind_of(name.rpartition(".")[2])
        whole = f"{space}.b{32 if 'x' in kind else kind[-2:]}"
        yield (
            f"st.{whole} {place}, <{kind}; atom.{space}.{name} >{kind}, {place}, <{kind};"
            f"ld.{whole} >{kind}, {place}"
        )
    yield (
        "st.global.b32 [own], <few; atom.global.cas.b32 >i32, [own], <few, <i32;"
        "ld.global.b32 >i32, [own]"
    )


# An MMA's type: the kind of a register of it, and the elements in one.
REGISTERS = {
    "f16": ("f16x2", 2),
    "bf16": ("bf16x2", 2),
    "tf32": ("f32", 1),
    "e4m3": ("e4m3x4", 4),
    "e5m2": ("e5m2x4", 4),
    **{name: ("i32", 32 // int(name[1:])) for name in ["s8", "u8", "s4", "u4", "b1"]},
}


def sums_of(name, count, style):
    kind = {"f16": f"{style}:f16x2", "f32": f"{style}:f32", "s32": "i32"}[name]
    return kind, count // 2 if name == "f16" else count


def metadata_of(name):
    return "<halvesx8" if name == "tf32" else "<sparsex8"


def mma(d, a, b, steps, m=16, selector=None, style="tiny", suffix=""):
    (left, per_register), right, sparse = REGISTERS[a], REGISTERS[b][0], selector is not None
    sums, count = sums_of(d, m // 4, style)
    name = "mma.sp::ordered_metadata" if sparse else "mma"
    operands = [
        vector(">" + sums, count),
        vector(f"<{style}:{left}", steps * m // 8),
        vector(f"<{style}:{right}", steps << sparse),
        vector("<" + sums, count),
        *([metadata_of(a), str(selector)] if sparse else []),
    ]
    shape = f"m{m}n8k{4 * per_register * steps << sparse}"
    return f"{name}.sync.aligned.{shape}.row.col.{d}.{a}.{b}.{d}{suffix} " + ", ".join(operands)


def products():
    real = [("f16", "f16", "f16"), *(("f32", name, name) for name in ["f16", "bf16", "tf32"])]
    whole = [("s32", "s8", "u8"), ("s32", "u4", "s4")]
    for types, steps in product(real + whole, [1, 2]):
        yield mma(*types, steps)
        for selector in range((4 if types in real else 2) // steps):
            yield mma(*types, steps, selector=selector)
    yield from (mma(*types, 1, m=8) for types in whole)
    yield mma("s32", "s8", "s8", 2, suffix=".satfinite")
    yield from (mma("f32", "e4m3", "e5m2", 2, selector=selector) for selector in [None, 0])
    for m, steps in (8, 1), (16, 1), (16, 2):
        yield mma("s32", "b1", "b1", steps, m=m, suffix=".and.popc")
    for m, k in (8, 4), (16, 4), (16, 8), (16, 16):
        a, b, c = (vector("<tiny:f64", count) for count in [m * k // 32, k // 4, m // 4])
        d = vector(">f64", m // 4)
        yield f"mma.sync.aligned.m{m}n8k{k}.row.col.f64.f64.f64.f64 {d}, {a}, {b}, {c}"


def wgmma(d, name, swizzle, a="shared", transposes=(0, 0), selector=None, style="tiny", start=0):
    (kind, per_register), sparse = REGISTERS[name], selector is not None
    sums, count = sums_of(d, 12, style)
    descriptor = swizzle << 62 | 64 << 32 | 128 << 16 | start
    operands = [
        vector("=" + sums, count),
        "wide" if a == "shared" else vector(f"<{style}:{kind}", 4),
        "other",
        *([metadata_of(name), selector] if sparse else []),
        1,
        *([] if d == "s32" else [1, -1]),
        *(transposes[a != "shared" :] if per_register == 2 else []),
    ]
    shape = f"m64n24k{8 * per_register << sparse}"
    return (
        f"add.u64 wide, base, {descriptor}; add.u64 other, wide, 512; wgmma.fence.sync.aligned;"
        f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.{shape}.{d}.{name}.{name} "
        + ", ".join(map(str, operands))
        + "; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0"
    )


def group_products(d, name):
    per_register = REGISTERS[name][1]
    for swizzle, a in product(range(4), ["shared", "registers"]):
        yield wgmma(d, name, swizzle, a)
        if per_register == 2:
            yield wgmma(d, name, swizzle, a, transposes=(1, 1))
    yield wgmma(d, name, 1, start=2)
    yield wgmma(d, name, 1, start=3 << 49 | 24)
    for selector, swizzle, a in product(
        range(1 if per_register == 4 else 2), range(3), ["shared", "registers"]
    ):
        yield wgmma(d, name, swizzle, a, selector=selector)


def tensor_loads(rows, columns):
    for x, y in (0, 0), (-8, -3), (52, 61):
        yield (
            "fence.proxy.async; bar.sync 0;"
            f"@first mbarrier.arrive.expect_tx.shared.b64 _, [full], {4 * rows * columns};"
            "@first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            f" [tile], [map, {{{x}, {y}}}], [full];"
            "again: mbarrier.try_wait.parity.shared.b64 done, [full], phase; @!done bra again;"
            f"xor.b32 phase, phase, 1; ld.shared.v4.b32 {vector('>i32', 4)}, [start]; bar.sync 0"
        )


def approximate():
    for name in "rcp", "sin", "cos", "ex2", "ex2.ftz":
        operation, _, flush = name.partition(".")
        yield f"{operation}.approx{flush and '.ftz'}.f32 >f32, <mild:f32"
    yield from forms("abs.f32 word, <mild:f32; {}.approx.f32 >f32, word", ["sqrt", "rsqrt", "lg2"])
    yield from forms("div.{}.f32 >f32, <mild:f32, <mild:f32", ["approx", "full"])


FAMILIES = {
    **{
        cases.__name__: Family(list(cases()))
        for cases in [
            integer,
            bitwise,
            video,
            floating,
            comparison,
            conversion,
            collective,
            atomic,
            products,
        ]
    },
    **{
        f"wgmma-{d}-{name}": Family(list(group_products(d, name)), f"tiny:{REGISTERS[name][0]}")
        for d, name in [
            ("f16", "f16"),
            ("f32", "bf16"),
            ("f32", "tf32"),
            ("f32", "e4m3"),
            ("s32", "s8"),
        ]
    },
    **{
        f"tma-{columns}-{swizzle}": Family(
            list(tensor_loads(12, columns)), box=f"12x{columns}/{swizzle}"
        )
        for columns, swizzle in [(12, 0), (8, 32), (16, 64), (32, 128), (8, 128)]
    },
    "approximate": Family(list(approximate()), bound=2**-19),
    "tanh": Family(["tanh.approx.f32 >f32, <mild:f32"], bound=2**-10),
    "rounded-mma": Family(
        [mma("f32", name, name, 2, style="mild") for name in ["f16", "bf16", "tf32"]]
        + [wgmma("f32", "f16", 1, style="mild")],
        "mild:f16x2",
        bound=2**-15,
    ),
    "rounded-fp8": Family([wgmma("f32", "e4m3", 1, style="mild")], "mild:e4m3x4", bound=2**-4),
}
