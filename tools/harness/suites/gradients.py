"""The cases of `tools/bench gradients`. All are in bf16."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from harness.measure import DEVICE, Run, as_tuple
from harness.suite import Setup, Suite, library

Function = Callable[..., Any]
CHECKED = 2  # How much of the first input's first axis has its gradient checked.


@dataclass
class Operator:
    # In a shape, R is the rows and N the width. A letter before it changes the normal numbers:
    # c makes them a constant, p probabilities, l their logs, i labels, f f32, and s small.
    inputs: str
    ours: Function
    plain: Function
    liger: Function | None = None
    is_mean: bool = False


def liger(name: str, *args: Any, **kwargs: Any) -> Any:
    functions = importlib.import_module("liger_kernel.transformers.functional")
    return getattr(functions, f"liger_{name}")(*args, **kwargs)


def ours(name: str, **settings: Any) -> Function:
    return lambda *inputs: library(name)(*inputs, **settings)


def normed(x: Any) -> Any:
    return x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return (normed(h) * weight).to(x.dtype), h


def poly_norm(x: Any, w: Any, bias: Any) -> Any:
    v = x.float()
    return (w[0] * normed(v**3) + w[1] * normed(v**2) + w[2] * normed(v) + bias).to(x.dtype)


def sparsemax(x: Any) -> Any:
    with torch.no_grad():
        ordered = x.float().sort(-1, descending=True).values
        counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
        kept = x > ((ordered.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    threshold = ((x.float() * kept).sum(-1, keepdim=True) - 1) / kept.sum(-1, keepdim=True)
    return ((x - threshold) * kept).to(x.dtype)


def jsd(log_q: Any, log_p: Any) -> Any:
    x, y = log_q.float(), log_p.float()
    log_m = ((x.exp() + y.exp()) / 2).log()
    return (x.exp() * (x - log_m) + y.exp() * (y - log_m)).sum() / (2 * len(x))


def cross_entropy(logits: Any, target: Any) -> Any:
    x = 30 * (logits.float() / 30).tanh()
    return F.cross_entropy(x, target, label_smoothing=0.1) + 1e-4 * x.logsumexp(-1).square().mean()


def grpo_loss(logits: Any, tokens: Any, advantages: Any, old: Any, reference: Any) -> Any:
    logp = (logits[:, :-1].float() / 0.9).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    ratio, gap, gain = (logp - old).exp(), reference - logp, advantages[:, None]
    return 0.04 * (gap.exp() - gap - 1) - torch.minimum(ratio * gain, ratio.clamp(0.8, 1.4) * gain)


def our_grpo_loss(logits: Any, tokens: Any, advantages: Any, old: Any, reference: Any) -> Any:
    # As in Liger, the logits have one token too many. Masking it is cheaper than slicing it off.
    tokens, old, reference, mask = (F.pad(x, (0, 1)) for x in (tokens, old, reference, tokens >= 0))
    named = {"old_logp": old, "ref_logp": reference, "mask": mask}
    return library("grpo_loss")(logits, tokens, advantages, **named)[0][:, :-1]


def liger_grpo_loss(logits: Any, tokens: Any, advantages: Any, old: Any, reference: Any) -> Any:
    function = importlib.import_module("liger_kernel.transformers.grpo_loss").triton_grpo_loss
    return function(logits, old, reference, tokens, advantages, inplace=False)[0]


def partial_rope(x: Any, cos: Any, sin: Any) -> Any:
    a, b, rest = x.split([32, 32, 64], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def mrope(x: Any, cos: Any, sin: Any) -> Any:
    sections = (table.split([16, 24, 24], -1) for table in (cos, sin))
    c, s = (torch.cat([part[..., i, :] for i, part in enumerate(t)], -1)[:, None] for t in sections)
    a, b = x.chunk(2, -1)
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def our_mrope(x: Any, cos: Any, sin: Any) -> Any:
    return library("mrope")(x, *(t.transpose(0, 1)[:, :, None] for t in (cos, sin)), 16, 24)


def liger_mrope(x: Any, cos: Any, sin: Any) -> Any:
    # It rotates queries and keys in one launch, and reads the first half of each table.
    q, k = x[None].transpose(1, 2), x.new_empty(1, 1, len(x), 128)
    return liger("qwen2vl_mrope", q, k, *doubled(cos, sin), [16, 24, 24])[0].transpose(1, 2)[0]


@functools.cache
def doubled(*tables: Any) -> list[Any]:
    return [table.transpose(0, 1)[:, None].repeat(1, 1, 1, 2) for table in tables]


def mhc_coeffs(x: Any, phi: Any, bias: Any, *alphas: Any) -> Any:
    flat = x.flatten(1)
    mixed = (flat @ phi).float() * (flat.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    parts = zip(mixed.split([4, 4, 16], -1), alphas, bias.split([4, 4, 16]), strict=True)
    pre, post, res = (mix * alpha + b for mix, alpha, b in parts)
    res = res.view(-1, 4, 4).softmax(-1) + 1e-6
    for axis in [1, 2] * 19 + [1]:
        res = res / (res.sum(axis, keepdim=True) + 1e-6)
    return pre.sigmoid(), 2 * post.sigmoid(), res


def mhc_post_res(x: Any, f_out: Any, post: Any, res: Any) -> Any:
    mixed = (res[..., None] * x[:, None].float()).sum(2)
    return (mixed + post[..., None] * f_out[:, None].float()).to(x.dtype)


OPERATORS = {
    "add_rms_norm": Operator(
        "R,N R,N N",
        ours("add_rms_norm"),
        add_rms_norm,
        lambda *inputs: liger("fused_add_rms_norm", *inputs, 1e-6, in_place=False),
    ),
    "gated_rms_norm": Operator(
        "R,N R,N N",
        ours("gated_rms_norm"),
        lambda x, g, w: (normed(x) * w * F.silu(g.float())).to(x.dtype),
    ),
    "modulated_rms_norm": Operator(
        "8,R//8,N 8,1,N N 8,1,N",
        lambda x, s, w, b: library("modulated_rms_norm")(x, s, weight=w, shift=b),
        lambda x, s, w, b: (normed(x) * w * (1 + s.float()) + b).to(x.dtype),
        lambda x, s, w, b: liger("modulated_rms_norm", x, w, s, b, in_place=False),
    ),
    "poly_norm": Operator(
        "R,N 3 1",
        ours("poly_norm"),
        poly_norm,
        lambda x, w, b: liger("poly_norm", x, w, b[0], in_place=False),
    ),
    "dyt": Operator(
        "R,N 1 N N",
        lambda x, a, g, b: library("dyt")(x, a, g, beta=b),
        lambda x, a, g, b: (a * x).tanh() * g + b,
        functools.partial(liger, "dyt"),
    ),
    "group_norm": Operator(
        "R//256,256,N 256 256",
        ours("group_norm", groups=32),
        lambda x, w, b: F.group_norm(x, 32, w, b),
        lambda *inputs: liger("group_norm", *inputs, 256, 32, 1e-5),
    ),
    "geglu": Operator(
        "R,N R,N",
        ours("geglu"),
        lambda g, u: F.gelu(g, approximate="tanh") * u,
        functools.partial(liger, "geglu"),
    ),
    "relu": Operator("R,N", ours("relu"), lambda x: x.relu()),
    "squared_relu": Operator(
        "R,N",
        ours("squared_relu"),
        lambda x: x.relu().square(),
        functools.partial(liger, "relu_squared"),
    ),
    "sparsemax": Operator(
        "R,N", ours("sparsemax"), sparsemax, functools.partial(liger, "sparsemax")
    ),
    "partial_rope": Operator("R,N//128,128 cR,1,32 cR,1,32", ours("rope", width=64), partial_rope),
    "mrope": Operator("R,N//128,128 cR,3,64 cR,3,64", our_mrope, mrope, liger_mrope),
    "mhc_coeffs": Operator(
        "R//4,4,N s4*N,24 f24 f1 f1 f1",
        lambda *inputs: library("mhc_coeffs")(*inputs)[:3],
        mhc_coeffs,
        lambda x, phi, b, *alphas: liger("mhc_coeffs", x, phi, b, *(a[0] for a in alphas)),
    ),
    "mhc_pre": Operator(
        "R//4,4,N fR//4,4",
        ours("mhc_pre"),
        lambda x, h: (x.float() * h[..., None]).sum(1).to(x.dtype),
        functools.partial(liger, "mhc_pre"),
    ),
    "mhc_post_res": Operator(
        "R//4,4,N R//4,N fR//4,4 fR//4,4,4",
        ours("mhc_post_res"),
        mhc_post_res,
        functools.partial(liger, "mhc_post_res"),
    ),
    "kl_div": Operator(
        "lR,N cpR,N",
        ours("kl_div"),
        lambda x, p: F.kl_div(x.float(), p.float(), reduction="batchmean"),
        functools.partial(liger, "kl_div", reduction="batchmean"),
        is_mean=True,
    ),
    "jsd": Operator("lR,N clR,N", ours("jsd"), jsd, functools.partial(liger, "jsd"), is_mean=True),
    "tvd": Operator(
        "pR,N cpR,N",
        ours("tvd"),
        lambda p, q: (p.float() - q.float()).abs().sum() / (2 * len(p)),
        functools.partial(liger, "tvd", reduction="batchmean"),
        is_mean=True,
    ),
    "cross_entropy": Operator(
        "R,N iR",
        ours("cross_entropy", label_smoothing=0.1, softcap=30, z_loss=1e-4, upcast=True),
        cross_entropy,
        functools.partial(
            liger, "cross_entropy", label_smoothing=0.1, softcap=30, lse_square_scale=1e-4
        ),
        is_mean=True,
    ),
    "grpo_loss": Operator(
        "4,R//4+1,N i4,R//4 c4 cl4,R//4 cl4,R//4", our_grpo_loss, grpo_loss, liger_grpo_loss
    ),
}
LOSSES = {"kl_div", "jsd", "tvd", "cross_entropy", "grpo_loss"}


def make_input(word: str, rows: int, width: int) -> Any:
    extents = word.lstrip("cplifs")
    letters = word.removesuffix(extents)
    shape = eval(f"[{extents}]", {"R": rows, "N": width})
    if "i" in letters:
        return torch.randint(width, shape, device=DEVICE)
    x = torch.randn(shape, dtype=torch.float32 if "f" in letters else torch.bfloat16, device=DEVICE)
    x = x * shape[0] ** -0.5 if "s" in letters else x
    x = x.softmax(-1) if "p" in letters else x.log_softmax(-1) if "l" in letters else x
    return x.requires_grad_("c" not in letters)


def step(function: Function, *inputs: Any, grads: list[Any]) -> Any:
    results = as_tuple(function(*inputs))
    typed = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return torch.autograd.grad(results, [x for x in inputs if x.requires_grad], typed)


def first_rows(gradients: Any) -> Any:
    return gradients[0][:CHECKED].float()


def operator(name: str, rows: int, width: int) -> Setup:
    own = OPERATORS[name]
    inputs = [make_input(word, rows, width) for word in own.inputs.split()]
    with torch.no_grad():
        grads = [torch.randn_like(result) for result in as_tuple(own.ours(*inputs))]

    def truth() -> Any:
        def first(x: Any) -> Any:
            part = x[:CHECKED] if x.shape[:1] == inputs[0].shape[:1] else x
            wide = part.detach().float() if x.is_floating_point() else part
            return wide.requires_grad_(x.requires_grad)

        found = step(own.plain, *map(first, inputs), grads=list(map(first, grads)))[0]
        return found * CHECKED / rows if own.is_mean else found

    # Some of Liger's backward kernels overwrite their inputs, so it gets copies.
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    compiled = torch.compile(own.plain, dynamic=False)
    peers: dict[str, Run] = {
        "torch.compile": functools.partial(step, compiled, *inputs, grads=grads)
    }
    peers["torch.compile"]()
    if own.liger:
        peers["Liger"] = functools.partial(step, own.liger, *copies, grads=grads)
        # Compiling now saves time, but Liger's dyt also tunes itself, which needs a quiet GPU.
        with contextlib.suppress(Exception):
            if name != "dyt":
                peers["Liger"]()
    return Setup(name, inputs, {"grads": grads}, 0, peers, first_rows, truth)


def our_loss(name: str) -> Function:
    function: Function = getattr(importlib.import_module("kiln.losses"), name)
    return function


def layer(tokens: int, width: int, vocabulary: int) -> list[Any]:
    hidden, weight = make_input("R,N", tokens, width), make_input("R,N", vocabulary, width)
    weight.data *= width**-0.5
    return [hidden, weight]


def linear_cross_entropy(tokens: int, width: int, vocabulary: int) -> Setup:
    hidden, weight = layer(tokens, width, vocabulary)
    inputs = [hidden, weight, make_input("iR", tokens, vocabulary)]
    grads = [torch.ones((), device=DEVICE)]

    def plain(h: Any, w: Any, target: Any) -> Any:
        return F.cross_entropy((h @ w.T).float(), target)

    def cut(*given: Any) -> Any:
        return importlib.import_module("cut_cross_entropy").linear_cross_entropy(*given)

    def truth() -> Any:
        first = hidden[:CHECKED].detach().float().requires_grad_()
        found = step(plain, first, weight.detach().float(), inputs[2][:CHECKED], grads=grads)
        return found[0] * CHECKED / tokens

    if DEVICE == "cuda":
        before = torch.cuda.memory_allocated() + hidden.nbytes + weight.nbytes
        torch.cuda.reset_peak_memory_stats()
        step(our_loss("linear_cross_entropy"), *inputs, grads=grads)
        extra = (torch.cuda.max_memory_allocated() - before) / 1e6
        print(f"linear_cross_entropy holds {extra:.0f} MB beyond its inputs and gradients")
    rivals = {"torch.compile": torch.compile(plain, dynamic=False), "cut-cross-entropy": cut}
    rivals["Liger"] = functools.partial(liger, "fused_linear_cross_entropy")
    peers: dict[str, Run] = {
        who: functools.partial(step, f, *inputs, grads=grads) for who, f in rivals.items()
    }
    peers["torch.compile"]()
    flops = 6 * tokens * width * vocabulary
    return Setup("linear_cross_entropy", inputs, {"grads": grads}, flops, peers, first_rows, truth)


def linear_jsd(tokens: int, width: int, vocabulary: int) -> Setup:
    inputs = layer(tokens, width, vocabulary)
    inputs += [x.detach() for x in layer(tokens, width, vocabulary)]
    grads = [torch.ones((), device=DEVICE)]

    def plain(h: Any, w: Any, teacher_h: Any, teacher_w: Any) -> Any:
        return jsd(*(x.float().log_softmax(-1) for x in (h @ w.T, teacher_h @ teacher_w.T)))

    def truth() -> Any:
        h, w, teacher_h, teacher_w = (x.detach().float() for x in inputs)
        first = (h[:CHECKED].requires_grad_(), w, teacher_h[:CHECKED], teacher_w)
        return step(plain, *first, grads=grads)[0] * CHECKED / tokens

    rivals = {"torch.compile": torch.compile(plain, dynamic=False)}
    rivals["Liger"] = functools.partial(liger, "fused_linear_jsd")
    peers: dict[str, Run] = {
        who: functools.partial(step, f, *inputs, grads=grads) for who, f in rivals.items()
    }
    peers["torch.compile"]()
    flops = 8 * tokens * width * vocabulary
    return Setup("linear_jsd", inputs, {"grads": grads}, flops, peers, first_rows, truth)


def standard_cases(kind: str) -> list[str]:
    if kind.startswith("linear_"):
        return [f"{kind} tokens=8192 width=4096 vocabulary=128256"]
    return [f"{kind} rows=2048 width=128256" if kind in LOSSES else f"{kind} rows=32768 width=4096"]


def find_kernel(name: str) -> Any:
    function = OPERATORS[name].ours if name in OPERATORS else our_loss(name)
    return functools.partial(step, function)


KINDS: dict[str, Callable[..., Setup]] = {n: functools.partial(operator, n) for n in OPERATORS}
KINDS |= {"linear_cross_entropy": linear_cross_entropy, "linear_jsd": linear_jsd}
SUITE = Suite(
    KINDS,
    standard_cases,
    find_kernel,
    host_cycles=3_000_000,  # Autograd and the peers are slow to enqueue.
)
