"""The language model, on a tiny random checkpoint, against the same model in NumPy."""

import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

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
# These take the loops along a row, and that over the logits, past their first step.
WIDE = CONFIG | {"hidden_size": 8200, "intermediate_size": 8, "num_hidden_layers": 1}
WORDY = CONFIG | {"hidden_size": 16, "vocab_size": 40001, "num_hidden_layers": 1}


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


@pytest.mark.parametrize("program", ["llama-simulated", "llama"])
@pytest.mark.parametrize(("config", "length"), [(CONFIG, 63), (OTHER, 21), (WIDE, 1), (WORDY, 2)])
def test_prefill_and_decode_give_the_models_logits(tmp_path, program, config, length):
    weights, prompt = random_weights(config), [300 - 7 * i % 301 for i in range(length)]
    save(tmp_path, config, weights, sharded=config is OTHER)
    result = llama(tmp_path, *prompt, "--tokens", 4, "--logits", tmp_path / "l", program=program)
    if "NVIDIA driver" in result.stderr or "was not built for" in result.stderr:
        pytest.skip("no such GPU")
    assert result.returncode == 0, result.stderr
    tokens = [int(word) for word in result.stdout.split()]
    logits = np.fromfile(tmp_path / "l", np.float32).reshape(4, -1)
    assert tokens == logits.argmax(-1).tolist()
    expected = reference_logits(config, weights, prompt + tokens[:-1])[-4:]
    assert (
        np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    ).max() < 0.02


@pytest.mark.parametrize(
    ("config", "recorded"),
    [
        (CONFIG, [-1.5556, -0.2347, -2.3759, -0.3891, -0.7895, -0.5888, -0.6663, -1.2934]),
        (OTHER, [10.5965, 0.9269, 9.0848, 11.006, -2.03, -0.5858, -1.9967, 15.2761]),
    ],
)
def test_the_reference_gives_what_transformers_5_17_gave(config, recorded):
    """The next test's last logits, for where PyTorch is not installed."""
    config = config | {"hidden_size": 144}
    logits = reference_logits(config, random_weights(config), list(range(0, 300, 9)))
    np.testing.assert_allclose(logits[-1, :8], recorded, atol=1e-3)


@pytest.mark.parametrize("config", [CONFIG, OTHER])
def test_the_reference_is_transformers_model(tmp_path, config):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    config = config | {"hidden_size": 144}  # It wants a multiple of the heads.
    weights, tokens = random_weights(config), list(range(0, 300, 9))
    save(tmp_path, config, weights, sharded=True)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs = model(torch.tensor([tokens])).logits[0].detach()
    np.testing.assert_allclose(reference_logits(config, weights, tokens), theirs, atol=1e-3)


@pytest.mark.skipif("LLAMA_CHECKPOINT" not in os.environ, reason="LLAMA_CHECKPOINT is not set")
def test_a_real_checkpoint_is_as_accurate_as_in_transformers(tmp_path):
    torch, transformers = (pytest.importorskip(name) for name in ("torch", "transformers"))
    folder, prompt = os.environ["LLAMA_CHECKPOINT"], [504, 3575, 282, 4649, 314]
    program = "llama" if torch.cuda.is_available() else "llama-simulated"
    result = llama(folder, *prompt, "--tokens", 3, "--logits", tmp_path / "l", program=program)
    assert result.returncode == 0, result.stderr
    text = torch.tensor([prompt + [int(word) for word in result.stdout.split()[:-1]]])

    def logits_in(dtype):
        model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
        return model(text).logits[0, -3:].detach().float().numpy()

    exact = logits_in(torch.float32)
    ours, theirs = (
        np.linalg.norm(logits - exact) / np.linalg.norm(exact)
        for logits in (
            np.fromfile(tmp_path / "l", np.float32).reshape(3, -1),
            logits_in(torch.bfloat16),
        )
    )
    print(f"relative error against f32: Kiln {ours:.4f}, transformers in bf16 {theirs:.4f}")
    assert ours < 1.5 * theirs


def test_bad_input_is_named(tmp_path):
    weights = random_weights(CONFIG)

    def refusal(*words):
        result = llama(tmp_path, *(words or [1]))
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr

    assert "config.json: it cannot be opened" in refusal()
    for change, cause in [
        ({"model_type": "gpt2"}, 'model_type is "gpt2"'),
        ({"mlp_bias": True}, "mlp_bias is true"),
        ({"rope_scaling": {"type": "yarn"}}, '"yarn" is not supported'),
        ({"rope_theta": 0}, "no finite frequencies"),
        ({"vocab_size": -1}, "vocab_size must be"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 208}, "gate_proj.weight: its shape is [200,136]"),
    ]:
        save(tmp_path, CONFIG | change, weights)
        assert cause in refusal()
    save(tmp_path, CONFIG, weights)
    assert "token 301 is not in the vocabulary" in refusal(1, 301)
    assert "'-1' is not a number" in refusal(-1)
    assert "do not fit in a cache of 4" in refusal(1, 2, 3, 4, 5, "--cache", 4)
    assert "at most 131072 tokens" in refusal(1, "--tokens", 1 << 24)
    whole = (tmp_path / "model.safetensors").read_bytes()
    for content, cause in [
        (whole[:-1], "the file is truncated"),
        (whole[:100], "its header is damaged"),
        (whole.replace(b"{", b"[", 1), "its JSON is damaged"),
    ]:
        (tmp_path / "model.safetensors").write_bytes(content)
        assert cause in refusal()


def test_the_program_needs_only_the_runtime():
    listing = subprocess.check_output(["readelf", "-d", BIN / "llama"], text=True)
    assert [word for word in listing.split() if "libkiln" in word] == ["[libkiln-runtime.so]"]
