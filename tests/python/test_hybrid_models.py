"""Small random models with recurrences and experts, against transformers' own code."""

import copy
import pickle

import pytest

import kiln

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
import kiln.transformers  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
COMMON = {"hidden_size": 64, "vocab_size": 97, "num_hidden_layers": 2, "initializer_range": 0.1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 48}
# Every expert is chosen, since rounding may change a close choice. The last test is of that.
EXPERTS = {"moe_intermediate_size": 40, "num_experts_per_tok": 4}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "n_routed_experts": 4, "n_group": 2, "topk_group": 2}
RECURRENT = {"causal_conv1d", "causal_conv1d_step", "gated_rms_norm"}
MODELS = {
    "qwen3_5_text": (HEADS | HYBRID, RECURRENT | {"gated_delta_rule", "gated_delta_rule_step"}),
    "mamba2": (
        {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 2, "chunk_size": 16},
        RECURRENT | {"ssd", "ssd_step"},
    ),
    "qwen3_moe": (
        HEADS | EXPERTS | {"num_experts": 4, "head_dim": 32},
        {"moe", "route_experts", "attention"},
    ),
    "deepseek_v3": (
        HEADS | EXPERTS | LATENT | {"first_k_dense_replace": 1},
        {"moe", "route_experts", "attention"},
    ),
}


def model_of(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | MODELS[kind][0] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def error(ours, theirs):
    return float((ours.detach().float() - theirs.detach()).norm() / theirs.detach().norm())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("kind", MODELS)
def test_training_and_generation_give_the_models_own_values(kind, device, launched):
    # The experts' kernels have no f32.
    dtype, tolerance = (torch.float16, 0.01) if "moe" in MODELS[kind][1] else (torch.float32, 2e-4)
    ours = model_of(kind).to(device, dtype)
    theirs = copy.deepcopy(ours).float()
    ours = pickle.loads(pickle.dumps(kiln.transformers.accelerate(ours)))
    tokens = torch.randint(97, (2, 21), device=device)

    def run(model):
        output = model.train()(tokens, labels=tokens, use_cache=False)
        (64 * output.loss).backward()
        results = [output.logits, *(p.grad for p in model.parameters())]
        cache = "cache_params" if kind == "mamba2" else "past_key_values"
        with torch.no_grad():
            output = model.eval()(tokens[:, :18], use_cache=True)
            for i in range(18, 21):
                output = model(tokens[:, i, None], use_cache=True, **{cache: output[cache]})
        return [*results, output.logits]

    for found, truth in zip(run(ours), run(theirs), strict=True):
        assert error(found, truth) < tolerance
    assert launched >= MODELS[kind][1]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("qwen3_moe", {"num_experts": 12}), ("deepseek_v3", {"n_routed_experts": 12, "n_group": 4})],
)
def test_a_router_chooses_the_models_own_experts(kind, changes, launched):
    theirs = model_of(kind, **changes)
    for name, buffer in theirs.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.2)
    x, spread = torch.randn(50, 64), []
    for model in (kiln.transformers.accelerate(copy.deepcopy(theirs)), theirs):
        _, weights, experts = model.model.layers[1].mlp.gate(x)
        spread.append(torch.zeros(50, 12).scatter(1, experts, weights))
    torch.testing.assert_close(*spread)
    assert launched == {"route_experts"}
