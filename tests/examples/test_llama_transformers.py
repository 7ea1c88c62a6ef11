"""The language model reads a folder as transformers does."""

import json
import os

import numpy as np
import pytest
from tiny_llama import (
    CONFIG,
    OTHER,
    STRETCHED,
    llama,
    random_weights,
    reference_logits,
    save,
    write_shard,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = CONFIG | {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
WEIGHTS, PROMPT = random_weights(SMALL), list(range(5, 300, 15))
TIED = {"tie_word_embeddings": True}
CONTEXT = "original_max_position_embeddings"


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


def assert_same_logits(folder):
    result = llama(folder, *PROMPT, "--tokens", 1, "--logits", folder / "logits")
    assert result.returncode == 0, result.stderr
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model(torch.tensor([PROMPT])).logits[0, -1].detach().numpy()
    ours = np.fromfile(folder / "logits", np.float32)
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "config",
    [
        SMALL | {"rope_scaling": STRETCHED, "rope_parameters": {"rope_theta": 5.0}},
        SMALL | {"rope_scaling": STRETCHED, "rope_parameters": None},
        SMALL | {"rope_scaling": {}, "rope_parameters": STRETCHED | {"rope_theta": 5.0}},
        SMALL | {"rope_scaling": STRETCHED | {CONTEXT: 2000}, CONTEXT: 16},
        SMALL | {"rope_scaling": without(STRETCHED, CONTEXT), "max_position_embeddings": 32},
        SMALL | {"rope_scaling": {"type": "linear", "factor": 4.0}, "hidden_act": "swish"},
        without(SMALL, "rope_theta", "rms_norm_eps", "head_dim", "num_key_value_heads"),
    ],
)
def test_a_config_means_the_same(tmp_path, config):
    save(tmp_path, config, WEIGHTS)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize(
    "weights",
    [
        WEIGHTS,
        without(WEIGHTS, "model.embed_tokens.weight"),
        {k.removeprefix("model."): w for k, w in without(WEIGHTS, "lm_head.weight").items()},
    ],
    ids=["both", "only the head", "a base model"],
)
def test_tying_supplies_only_what_is_missing(tmp_path, weights):
    save(tmp_path, SMALL | TIED, weights)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("named", [False, True])
def test_the_same_file_is_chosen_among_several(tmp_path, named):
    config = SMALL | ({"transformers_weights": "other.safetensors"} if named else {})
    save(tmp_path, config, WEIGHTS, sharded=True)
    for name, factor in [("model", 2), ("other", -1)]:
        head = {"lm_head.weight": factor * WEIGHTS["lm_head.weight"]}
        write_shard(tmp_path / f"{name}.safetensors", WEIGHTS | head, "BF16")
    assert_same_logits(tmp_path)


def test_generation_ends_at_the_same_token(tmp_path):
    def ours(*options):
        result = llama(tmp_path, *PROMPT[:3], "--tokens", 4, *options)
        return [int(word) for word in result.stdout.split()]

    def theirs():
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        return model.generate(torch.tensor([PROMPT[:3]]), max_new_tokens=4)[0, 3:].tolist()

    save(tmp_path, SMALL, WEIGHTS)
    text = theirs()
    save(tmp_path, SMALL | {"eos_token_id": text[0]}, WEIGHTS)
    assert ours() == theirs() == text[:1]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, text[2]]}))
    assert ours() == theirs() == text[:3]
    assert ours("--ignore-generation-config") == text


@pytest.mark.parametrize("config", [CONFIG, OTHER])
def test_the_reference_is_transformers_model(tmp_path, config):
    config = config | {"hidden_size": 144}  # It wants a multiple of the heads.
    weights, tokens = random_weights(config), list(range(0, 300, 9))
    save(tmp_path, config, weights, sharded=True)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs = model(torch.tensor([tokens])).logits[0].detach()
    np.testing.assert_allclose(reference_logits(config, weights, tokens), theirs, atol=1e-3)


@pytest.mark.skipif("LLAMA_CHECKPOINT" not in os.environ, reason="LLAMA_CHECKPOINT is not set")
def test_a_real_checkpoint_is_as_accurate_as_in_transformers(tmp_path):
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
