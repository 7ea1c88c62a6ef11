"""The cases of `tools/bench products`: Kiln's call, its peers, and the result in float64."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness.measure import DEVICE
from harness.peers import cublaslt
from harness.suite import Setup, Suite, library

# Results are checked on every so many rows.
STRIDE = 61


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def some_rows(matrix: Any) -> Any:
    return matrix[::STRIDE].double()


def rotation_for(size: int) -> int:
    return min(200_000_000 // size + 1, 8) if DEVICE == "cuda" else 1


def spread(scale: Any, like: Any, sides: tuple[int, int]) -> Any:
    """A scale for each element."""
    for axis, side in enumerate(sides):
        scale = scale.repeat_interleave(max(side, 1), axis)
    return scale[: like.shape[0], : like.shape[1]].double()


def fp8(
    a_sides: tuple[int, int],
    b_sides: tuple[int, int],
    m: int,
    n: int,
    k: int,
    fast: int = 0,
    wide: int = 0,
) -> Setup:
    """With `wide` the result is f32, so that its error is the accumulation's."""
    dtype = torch.float32 if wide else torch.bfloat16
    (a, a_scale), (b, b_scale) = (
        library("quantize_fp8")(normal(lines, k), block_rows=sides[0], block_columns=sides[1])
        for lines, sides in ((m, a_sides), (n, b_sides))
    )
    if a_sides[1]:
        a_scale = a_scale.T.contiguous().T  # As cuBLASLt needs it.
    inputs = [a, b.T, a_scale, b_scale.T]

    def truth() -> Any:
        left = some_rows(a.double() * spread(a_scale, a, a_sides))
        return left @ (b.double() * spread(b_scale, b, b_sides)).T

    settings = {"fast_accumulation": bool(fast), "dtype": dtype}
    operands = cublaslt.Operand(a, a_scale, a_sides), cublaslt.Operand(b, b_scale, b_sides)
    peers = {
        "cuBLASLt": cublaslt.product(*operands, bool(fast), dtype),
        "torch._scaled_mm": lambda: torch._scaled_mm(
            *inputs, out_dtype=dtype, use_fast_accum=bool(fast)
        ),
    }
    setup = Setup("scaled_matmul", inputs, settings, 2 * m * n * k, peers, some_rows, truth)
    setup.rotation = rotation_for((m + n) * k)
    return setup


def grouped(experts: int, m: int, n: int, k: int) -> Setup:
    """The experts' shares are log-normal, and the second has none."""
    shares = torch.randn(experts, generator=torch.Generator().manual_seed(experts)).mul(0.8).exp()
    shares[1] = 0
    ends = (shares.cumsum(0) / shares.sum() * m).round().int()
    a, b = normal(m, k), normal(experts, n, k).mT
    inputs = [a, b, ends.to(DEVICE)]

    def truth() -> Any:
        parts = a.tensor_split(ends[:-1].tolist())
        return some_rows(torch.cat([rows.float() @ b[g].float() for g, rows in enumerate(parts)]))

    peers = {"torch._grouped_mm": lambda: torch._grouped_mm(a, b, offs=inputs[2])}
    return Setup("grouped_matmul", inputs, {}, 2 * m * n * k, peers, some_rows, truth)


def moe(tokens: int, experts: int, choices: int, width: int, inner: int) -> Setup:
    x = normal(tokens, width) * width**-0.5
    gate, up = (normal(experts, inner, width).mT for _ in range(2))
    down = normal(experts, width, inner).mT
    weights, chosen = normal(tokens, experts).softmax(-1).topk(choices)

    def peer() -> Any:
        by_expert, order = chosen.flatten().sort()
        everyone = torch.arange(experts, device=DEVICE)
        ends = torch.searchsorted(by_expert, everyone, right=True, out_int32=True)
        rows = x[order // choices]
        hidden = F.silu(torch._grouped_mm(rows, gate, ends)) * torch._grouped_mm(rows, up, ends)
        results = torch._grouped_mm(hidden, down, ends)[order.argsort()]
        return (weights[:, None] @ results.view(tokens, choices, width))[:, 0]

    def truth() -> Any:
        rows = some_rows(x)
        total = torch.zeros_like(rows)
        for e in range(experts):
            hidden = F.silu(rows @ gate[e].double()) * (rows @ up[e].double())
            share = some_rows(weights * (chosen == e)).sum(1, keepdim=True)
            total += share * (hidden @ down[e].double())
        return total

    inputs = [x, gate, up, down, chosen, weights]
    flops = 6 * tokens * choices * width * inner
    return Setup("moe", inputs, {}, flops, {"PyTorch layer": peer}, some_rows, truth)


def moe_training(tokens: int, experts: int, choices: int, width: int, inner: int) -> Setup:
    x, grad = normal(tokens, width) * width**-0.5, normal(tokens, width)
    both, down = normal(experts, 2 * inner, width), normal(experts, width, inner)
    weights, chosen = normal(tokens, experts).softmax(-1).topk(choices)
    leaves = [t.requires_grad_() for t in (x, both, down, weights)]
    gate, up = (half.detach().contiguous().mT.requires_grad_() for half in both.chunk(2, 1))

    @torch.compile(dynamic=False)  # type: ignore[misc, untyped-decorator, unused-ignore]
    def layer(x: Any, both: Any, down: Any, weights: Any) -> Any:
        by_expert, order = chosen.flatten().sort()
        everyone = torch.arange(experts, device=DEVICE)
        ends = torch.searchsorted(by_expert, everyone, right=True, out_int32=True)
        g, u = torch._grouped_mm(x[order // choices], both.mT, ends).chunk(2, 1)
        results = torch._grouped_mm(F.silu(g) * u, down.mT, ends)[order.argsort()]
        return (weights[..., None] * results.view(tokens, choices, width)).sum(1)

    def ours() -> Any:
        y = library("moe")(x, gate, up, down.mT, chosen, weights, save=True)[0]
        return torch.autograd.grad(y, [x, gate, up, down, weights], grad)

    def truth() -> Any:
        rows = some_rows(x.detach()).requires_grad_()
        for e in range(experts):
            g, u = (rows @ both[e].detach().double().T).chunk(2, 1)
            share = some_rows(weights.detach() * (chosen == e)).sum(1, keepdim=True)
            (share * (F.silu(g) * u) @ down[e].detach().double().T).backward(some_rows(grad))
        return rows.grad

    peers = {"torch.compile": lambda: torch.autograd.grad(layer(*leaves), leaves, grad)}
    peers["torch.compile"]()
    flops = 18 * tokens * choices * width * inner
    return Setup(
        "moe", [], {}, flops, peers, lambda found: some_rows(found[0]), truth, through=ours
    )


def grouped_fp8(experts: int, m: int, n: int, k: int) -> Setup:
    """With DeepGEMM's sizes of groups, which lie within 30% of their mean."""
    shares = torch.rand(experts, generator=torch.Generator().manual_seed(experts)) * 0.6 + 0.7
    ends = (shares.cumsum(0) / shares.sum() * m).round().int()
    a, a_scale = library("quantize_fp8")(normal(m, k), block_rows=1, block_columns=128)
    b, b_scale = library("quantize_fp8")(normal(experts * n, k), block_rows=128, block_columns=128)
    inputs = [a, b.view(experts, n, k).mT, a_scale.T.contiguous().T]
    inputs += [b_scale.view(experts, n // 128, -1).mT, ends.to(DEVICE)]

    def truth() -> Any:
        right = b[-n:].double() * spread(b_scale[-n // 128 :], b[-n:], (128, 128))
        return (a[-16:].double() * spread(a_scale[-16:], a, (1, 128))) @ right.T

    return Setup("grouped_scaled_matmul", inputs, {}, 2 * m * n * k, {}, lambda c: c[-16:], truth)


def grouped_int4(experts: int, m: int, n: int, k: int) -> Setup:
    setup, dense = int4(m, n, k), grouped(experts, m, n, k)
    x, ends, given = setup.inputs[0], dense.inputs[2], [*setup.inputs[1:], setup.settings["zeros"]]
    packed, scales, zeros = (t.repeat(experts, 1, 1) for t in given)
    setup.kernel, setup.inputs, setup.settings = (
        "grouped_int4_matmul",
        [x, packed, scales, ends],
        {"zeros": zeros},
    )
    setup.peers = {
        "bf16 grouped_matmul": functools.partial(library("grouped_matmul"), *dense.inputs)
    }
    setup.bytes, setup.rotation, setup.scales = setup.bytes * experts, 1, {"bf16 grouped_matmul": 1}
    return setup


def int4(m: int, n: int, k: int) -> Setup:
    x = normal(m, k)
    packed, scales, zeros = library("quantize_int4")(normal(n, k))
    columns = torch.arange(k, device=DEVICE)
    shifts = (columns % 32 // 8 * 4 + columns % 2 * 16).int()
    numbers = packed[:, columns // 32 * 4 + columns % 8 // 2] >> shifts & 15
    exact = (numbers - zeros.T[:, columns // 128]) * scales.T[:, columns // 128].float()
    w, expected = exact.bfloat16(), x.double() @ exact.double().T
    return Setup(
        "int4_matmul",
        [x, packed, scales],
        {"zeros": zeros},
        2 * m * n * k,
        {
            "bf16 cuBLASLt": cublaslt.product(cublaslt.Operand(x), cublaslt.Operand(w)),
            "bf16 PyTorch": lambda: F.linear(x, w),
        },
        torch.Tensor.double,
        lambda: expected,
        packed.nbytes + scales.nbytes + zeros.nbytes,
        rotation=rotation_for(packed.nbytes),
    )


def sparse(m: int, n: int, k: int) -> Setup:
    fours = normal(m, k // 4, 4)
    w = fours.scatter(2, fours.abs().topk(2, largest=False).indices, 0).view(m, k)
    b = normal(n, k).T
    inputs = [*library("compress_sparse")(w), b]

    @functools.cache
    def searched() -> Callable[[], Any]:
        compressed = torch._cslt_compress(w)
        best = torch._C._cusparselt.mm_search(compressed, b, None, None, None, False)
        return lambda: torch._cslt_sparse_mm(compressed, b, None, None, None, False, *best[:3])

    compressed = functools.cache(lambda: torch._cslt_compress(w))
    peers: dict[str, Callable[[], Any]] = {
        "cuSPARSELt": lambda: torch._cslt_sparse_mm(compressed(), b),
        "cuSPARSELt, searched": lambda: searched()(),
        "dense cuBLAS": lambda: w @ b,
    }
    return Setup(
        "sparse_matmul",
        inputs,
        {},
        2 * m * n * k,
        peers,
        some_rows,
        lambda: some_rows(w) @ b.double(),
    )


def conv(batch: int, side: int, channels: int, stride: int = 1, groups: int = 1) -> Setup:
    """3 by 3, channels last."""
    torch.backends.cudnn.benchmark = True
    x, w = normal(batch, side, side, channels), normal(channels, 3, 3, channels // groups)
    planes, filters = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    step = max(batch - 1, 1)

    def peer() -> Any:
        return F.conv2d(planes, filters, stride=stride, padding=1, groups=groups).permute(
            0, 2, 3, 1
        )

    def truth() -> Any:
        columns = F.unfold(planes[::step].double(), 3, padding=1, stride=stride)
        sums = filters.reshape(groups, channels // groups, -1).double() @ columns.unflatten(
            1, (groups, -1)
        )
        return sums.flatten(1, 2).mT.flatten()

    settings = {"groups": groups, "stride": stride, "padding": 1, "channels_last": True}
    flops = 18 * batch * (side // stride * channels) ** 2 // groups
    return Setup(
        "conv",
        [x, w],
        settings,
        flops,
        {"cuDNN": peer},
        lambda y: y[::step].double().flatten(),
        truth,
        rotation=rotation_for(x.nbytes),
    )


def standard_cases(kind: str) -> list[str]:
    def products(*shapes: tuple[int, int, int]) -> list[str]:
        return [f"m={m} n={n} k={k}" for m, n, k in shapes]

    dense = products(
        *((n, n, n) for n in (1024, 2048, 4096, 8192)),
        (8192, 8192, 512),
        (4096, 14336, 4096),
        (4096, 4096, 14336),
        (128, 8192, 8192),
        (16, 14336, 4096),
    )
    layers = [
        (56, 64, 1),
        (56, 128, 2),
        (28, 128, 1),
        (28, 256, 2),
        (14, 256, 1),
        (14, 512, 2),
        (7, 512, 1),
    ]
    cases = {
        "fp8": dense,
        "fp8_rows": dense,
        "fp8_blocks": dense,
        "grouped": [
            "experts=8 m=8192 n=14336 k=4096",
            "experts=8 m=8192 n=4096 k=14336",
            "experts=8 m=512 n=14336 k=4096",
            "experts=64 m=32768 n=1408 k=2048",
            "experts=64 m=16384 n=2048 k=1408",
            "experts=64 m=1024 n=1408 k=2048",
        ],
        "moe": [
            "tokens=4096 experts=8 choices=2 width=4096 inner=14336",
            "tokens=4096 experts=64 choices=6 width=2048 inner=1408",
        ],
        "moe_training": [
            "tokens=16384 experts=128 choices=8 width=2048 inner=768",
            "tokens=8192 experts=8 choices=2 width=4096 inner=14336",
            "tokens=8192 experts=64 choices=6 width=2048 inner=1408",
        ],
        "grouped_fp8": [
            f"experts={experts} m=32768 n={n} k={k}"
            for experts in (4, 8)
            for n, k in ((4096, 7168), (7168, 2048))
        ],
        "grouped_int4": ["experts=8 m=64 n=14336 k=4096", "experts=64 m=1024 n=1408 k=2048"],
        "int4": products(
            (16, 14336, 4096),
            (16, 4096, 14336),
            (16, 8192, 8192),
            (16, 4096, 4096),
            (16, 28672, 8192),
        ),
        "sparse": products((8192, 8192, 8192), (4096, 4096, 4096)),
        "conv": [
            f"batch={batch} side={side} channels={channels} stride={stride}"
            for batch in (32, 256)
            for side, channels, stride in layers
        ],
    }
    return [f"{kind} {case}" for case in cases[kind]]


SUITE = Suite(
    {
        "fp8": functools.partial(fp8, (0, 0), (0, 0)),
        "fp8_rows": functools.partial(fp8, (1, 0), (1, 0)),
        "fp8_blocks": functools.partial(fp8, (1, 128), (128, 128)),
        "grouped": grouped,
        "moe": moe,
        "moe_training": moe_training,
        "grouped_fp8": grouped_fp8,
        "grouped_int4": grouped_int4,
        "int4": int4,
        "sparse": sparse,
        "conv": conv,
    },
    standard_cases,
)
