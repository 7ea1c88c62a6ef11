"""The language model, on a tiny random checkpoint, against the same model in NumPy."""

import subprocess

import numpy as np
import pytest
from tiny_llama import BIN, CONFIG, OTHER, STRETCHED, llama, random_weights, reference_logits, save

# These take the loops along a row, and that over the logits, past their first step.
WIDE = CONFIG | {"hidden_size": 8200, "intermediate_size": 8, "num_hidden_layers": 1}
WORDY = CONFIG | {"hidden_size": 16, "vocab_size": 40001, "num_hidden_layers": 1}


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
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic"}}, '"dynamic" is not'),
        ({"rope_parameters": {"full_attention": STRETCHED}}, "one object, for all layers"),
        ({"rope_scaling": STRETCHED | {"low_freq_factor": 5}}, "at most high_freq_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be a number"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"is_causal": False}, "is_causal is false"),
        ({"sliding_window": 4}, "sliding_window is not supported"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types must"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config is not"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings must be"),
        ({"transformers_weights": "../model.safetensors"}, "must be in the model's folder"),
        ({"repetition_penalty": 1.2}, "repetition_penalty is 1.2; only 1 is supported; --ignore"),
        ({"suppress_tokens": [3]}, "suppress_tokens is not supported"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"rope_theta": 0}, "no finite frequencies"),
        ({"vocab_size": -1}, "vocab_size must be"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 208}, "gate_proj.weight: its shape is [200,136]"),
    ]:
        save(tmp_path, CONFIG | change, weights)
        assert cause in refusal()
    save(tmp_path, CONFIG, weights | {"norm.weight": weights["model.norm.weight"]})
    assert "more than one model.norm.weight" in refusal()
    save(tmp_path, CONFIG, weights)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "merge the adapter" in refusal()
    (tmp_path / "adapter_config.json").unlink()
    assert "token 301 is not in the vocabulary" in refusal(1, 301)
    assert "'-1' is not a number" in refusal(-1)
    assert "do not fit in a cache of 4" in refusal(1, 2, 3, 4, 5, "--cache", 4)
    assert "at most 131072 tokens" in refusal(1, "--tokens", 1 << 24)
    whole = (tmp_path / "model.safetensors").read_bytes()
    for content, cause in [
        (whole[:-1], "it is truncated"),
        (whole[:100], "it is truncated, in its header"),
        (whole.replace(b"{", b"[", 1), "it is not a safetensors file"),
        (whole.replace(b'":', b'";', 1), "its header is damaged"),
    ]:
        (tmp_path / "model.safetensors").write_bytes(content)
        assert cause in refusal()


def test_the_program_needs_only_the_runtime():
    listing = subprocess.check_output(["readelf", "-d", BIN / "llama"], text=True)
    assert [word for word in listing.split() if "libkiln" in word] == ["[libkiln-runtime.so.0.2]"]
