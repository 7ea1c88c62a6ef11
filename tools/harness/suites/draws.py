"""Draws the cases of `tools/bench shapes` from the sizes that published models have."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

Case = dict[str, Any]


class Model(NamedTuple):
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int


LANGUAGE_MODELS = [
    Model(768, 3072, 12, 12, 64),  # GPT-2
    Model(896, 4864, 14, 2, 64),  # Qwen2.5 0.5B
    Model(1024, 3072, 16, 8, 128),  # Qwen3 0.6B
    Model(1536, 8960, 12, 2, 128),  # Qwen2.5 1.5B
    Model(2048, 8192, 32, 8, 64),  # Llama 3.2 1B
    Model(2304, 9216, 8, 4, 256),  # Gemma 2 2B
    Model(2560, 9728, 32, 8, 128),  # Qwen3 4B
    Model(3072, 8192, 32, 32, 96),  # Phi-3 mini
    Model(3584, 18944, 28, 4, 128),  # Qwen2.5 7B
    Model(4096, 11008, 32, 32, 128),  # Llama 2 7B
    Model(4096, 14336, 32, 8, 128),  # Llama 3 8B
    Model(5120, 13824, 40, 40, 128),  # Llama 2 13B
    Model(5120, 27648, 40, 8, 128),  # Qwen2.5 32B
    Model(8192, 28672, 64, 8, 128),  # Llama 3 70B
]
# Heads, head size and length: ViT-B, CLIP, SigLIP, DINOv2, Whisper, Stable Diffusion XL and FLUX.
ENCODERS = [
    (12, 64, 197),
    (16, 64, 577),
    (16, 72, 729),
    (24, 64, 1370),
    (20, 64, 1500),
    (10, 64, 4096),
    (24, 128, 4608),
]
VOCABULARIES = [32000, 50257, 128256, 151936, 256000]


def between(chance: Random, low: int, high: int) -> int:
    """Each doubling is as likely as any other."""
    return round(low * float((high / low) ** chance.random()))


def weight(chance: Random, least_width: int = 0) -> Case:
    model = chance.choice([model for model in LANGUAGE_MODELS if model.width >= least_width])
    n, k = chance.choice(
        [
            ((model.heads + 2 * model.kv_heads) * model.head_size, model.width),
            (model.width, model.heads * model.head_size),
            (model.inner, model.width),
            (model.width, model.inner),
        ]
    )
    return {"n": n, "k": k}


def linear(chance: Random) -> Case:
    return {"tokens": between(chance, 1, 4096), **weight(chance)}


def int4(chance: Random) -> Case:
    return {"tokens": between(chance, 1, 16), **weight(chance, least_width=4096)}


def product(chance: Random) -> Case:
    layer, length = weight(chance), 8 * between(chance, 16, 256)
    heads = {"batch": between(chance, 8, 128), "m": length}
    size, rank = chance.choice([64, 128]), chance.choice([16, 32, 64, 128, 256])
    batched: list[Case] = [
        heads | {"n": length, "k": size, "order": "nt"},
        heads | {"n": size, "k": length, "order": "nn"},
        {"batch": chance.choice([4, 8, 16]), "m": between(chance, 16, 512), "n": 1408, "k": 2048},
    ]
    gradient = {"m": layer["n"], "n": layer["k"], "k": between(chance, 512, 8192), "order": "tn"}
    long = {"m": rank, "n": 64 * between(chance, 1, 16), "k": 64 * between(chance, 128, 2048)}
    long_k = long | {"order": chance.choice(["nt", "tn"])}
    return chance.choice([chance.choice(batched), gradient, long_k])


def heads_of(model: Model) -> Case:
    return {"heads": model.heads, "kv_heads": model.kv_heads, "size": model.head_size}


def training(chance: Random) -> Case:
    """Self-attention: causal in a language model, or whole in an encoder."""
    if chance.random() < 0.6:
        length = between(chance, 128, 16384)
        case = heads_of(chance.choice(LANGUAGE_MODELS)) | {"causal": 1}
    else:
        heads, size, length = chance.choice(ENCODERS)
        case = {"heads": heads, "kv_heads": heads, "size": size}
    return {"batch": between(chance, 1, 16384 // length), "queries": length, "keys": length} | case


def attention(chance: Random) -> Case:
    """Half of the cases read a cache: for one new token, or for a chunk of them."""
    if chance.random() < 0.5:
        return training(chance)
    queries, keys = chance.choice([1, between(chance, 2, 512)]), between(chance, 512, 32768)
    batch = between(chance, 1, max(min(65536 // keys, 512 // queries), 1))
    lengths = {"batch": batch, "queries": queries, "keys": keys}
    return lengths | heads_of(chance.choice(LANGUAGE_MODELS))


def rows(chance: Random) -> Case:
    op = chance.choice(["top_k", "argmax", "softmax", "rms_norm", "layer_norm"])
    lengths = [model.width for model in LANGUAGE_MODELS] if "norm" in op else VOCABULARIES
    case = {"op": op, "count": between(chance, 1, 4096), "length": chance.choice(lengths)}
    return case | ({"k": chance.choice([1, 8, 20, 50, 256])} if op == "top_k" else {})


def conv(chance: Random) -> Case:
    stage = chance.randrange(4)
    side, wide = 56 >> stage, 64 << stage
    patch, level = chance.choice([14, 16]), chance.randrange(3)
    # The input's side and channels, then the output's channels, the window, stride and groups.
    networks = [
        [  # ResNet
            (224, 3, 64, 7, 2, 1),
            (side, wide, wide, 3, 1, 1),
            (2 * side, wide, wide, 3, 2, 1),
            (side, wide, 4 * wide, 1, 1, 1),
            (side, 4 * wide, wide, 1, 1, 1),
        ],
        [(side, 2 * wide, 2 * wide, 3, 1, 32)],  # ResNeXt
        [  # ConvNeXt
            (224, 3, 96, 4, 4, 1),
            (side, 96 << stage, 96 << stage, 7, 1, 96 << stage),
            (56 >> level, 96 << level, 192 << level, 2, 2, 1),
        ],
        [(224, 3, chance.choice([768, 1024]), patch, patch, 1)],  # ViT
        [(64 >> level, c << level, 320 << level, 3, 1, 1) for c in (320, 640)],  # A U-Net
    ]
    layer = chance.choice([layer for network in networks for layer in network])
    names = ("side", "channels", "filters", "window", "stride", "groups")
    return {"batch": between(chance, 1, 64)} | dict(zip(names, layer, strict=True))


DRAWS: dict[str, Callable[[Random], Case]] = {
    draw.__name__: draw for draw in (linear, product, int4, attention, training, rows, conv)
}


def cases(kind: str, seed: int, count: int) -> list[str]:
    """A kind's cases do not depend on which other kinds are drawn."""
    chance = Random(f"{kind} {seed}")
    drawn = (DRAWS[kind](chance) for _ in range(count))
    return [" ".join([kind, *(f"{key}={value}" for key, value in case.items())]) for case in drawn]
