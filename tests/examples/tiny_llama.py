"""Tiny random checkpoints, the model in NumPy, and how to run the program."""

import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

BIN = Path(os.environ.get("KILN_BUILD_DIR", Path(__file__).parents[2] / "build")) / "bin"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 136,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "rms_norm_eps": 0.1,
    "rope_theta": 100.0,
}
STRETCHED = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
OTHER = CONFIG | {"head_dim": 128, "tie_word_embeddings": True, "rope_scaling": STRETCHED}


def random_weights(config):
    """Values that bf16 holds exactly."""
    rng = np.random.default_rng(3)
    width, hidden, size = (config[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (hidden, width),
            "mlp.up_proj": (hidden, width),
            "mlp.down_proj": (width, hidden),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    weights = {}
    for name, shape in shapes.items():
        values = rng.normal(size=shape).astype(np.float32)
        if len(shape) == 1:
            values = 1 + values / 4
        elif "embed" not in name:
            values *= 1.3 * shape[1] ** -0.5
        weights[f"{name}.weight"] = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return weights


def write_shard(path, weights, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        raw = (values if dtype == "F32" else values.view(np.uint16)[..., 1::2]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def save(folder, config, weights, sharded=False):
    (folder / "config.json").write_text(json.dumps(config))
    if not sharded:
        return write_shard(folder / "model.safetensors", weights, "BF16")
    files = {name: f"{i % 2}.safetensors" for i, name in enumerate(weights)}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file, dtype in (("0.safetensors", "F32"), ("1.safetensors", "BF16")):
        write_shard(folder / file, {n: w for n, w in weights.items() if files[n] == file}, dtype)


def reference_logits(config, weights, tokens):
    size, count = config["head_dim"], len(tokens)
    frequencies = config["rope_theta"] ** -(np.arange(0, size, 2) / size)
    if "rope_scaling" in config:
        waves = 2 * np.pi / frequencies
        kept = np.interp(64 / waves, [1, 4], [0, 1])
        frequencies = kept * frequencies + (1 - kept) * frequencies / 8
    turns = np.exp(1j * np.outer(np.arange(count), frequencies))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x, name, rotated):
        y = linear(x, name).reshape(count, -1, size).transpose(1, 0, 2)
        z = (y[..., : size // 2] + 1j * y[..., size // 2 :]) * (turns if rotated else 1)
        return np.concatenate([z.real, z.imag], -1).repeat(6 // len(y), 0)

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{n}_proj", n != "v") for n in "qkv")
        scores = np.exp(q @ k.transpose(0, 2, 1) / size**0.5) * np.tri(count)
        attended = (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2)
        x = x + linear(attended.reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    last = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return linear(norm(x, "model.norm"), last)


def llama(folder, *words, program="llama-simulated"):
    command = [BIN / program, folder, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
