import copy
import inspect
import io
import os
import pickle

import pytest

import kiln

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from transformers.models.llama import modeling_llama as llama  # noqa: E402

import kiln.transformers  # noqa: E402
from kiln.transformers import accelerate  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
KERNELS = {"rms_norm", "rope", "attention", "linear", "swiglu", "cross_entropy"}
BACKWARD = {"matmul", "add_rms_norm_backward"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def models(device):
    """Kiln's in bf16, and the same weights in f32 on the model's own code."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 200, "head_dim": 64, "vocab_size": 301}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.08)
    ours = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    theirs = copy.deepcopy(ours).float()
    return accelerate(ours), theirs


def error(ours, theirs):
    return float((ours.detach().float() - theirs.detach()).norm() / theirs.detach().norm())


@pytest.mark.parametrize("padded", [False, True])
def test_a_training_step_gives_the_same_loss_and_gradients(models, padded, launched):
    tokens = torch.randint(301, (2, 37), device=models[0].device)
    mask = torch.ones_like(tokens)
    mask[0, 30:] = not padded
    losses = []
    for model in models:
        labels = tokens.masked_fill(mask == 0, -100)
        losses.append(model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss)
        losses[-1].backward()
    assert launched - BACKWARD == {"add_rms_norm"} | KERNELS - ({"attention"} if padded else set())
    assert error(*losses) < 2e-3
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert error(ours.grad, theirs.grad) < 0.04


@pytest.mark.parametrize("autocast", [False, True])
def test_f32_weights_train_with_and_without_autocast(models, autocast):
    ours, theirs = models[0].float(), models[1]
    tokens = torch.randint(301, (1, 21), device=ours.device)
    with torch.autocast(ours.device.type, torch.bfloat16, autocast):
        loss = ours(tokens, labels=tokens).loss
    loss.backward()
    theirs(tokens, labels=tokens).loss.backward()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert error(a.grad, b.grad) < (0.04 if autocast else 1e-4)


def test_decoding_with_a_cache_gives_the_same_logits(models):
    tokens = torch.randint(301, (1, 24), device=models[0].device)
    with torch.no_grad():
        cache, pieces = None, []
        for piece in tokens.split([20, 1, 3], 1):
            result = models[0](piece, past_key_values=cache)
            cache = result.past_key_values
            pieces.append(result.logits)
        for ours, theirs in zip(pieces, models[1](tokens).logits.split([20, 1, 3], 1), strict=True):
            assert error(ours, theirs) < 0.025


def test_another_model_is_refused():
    with pytest.raises(kiln.InputError, match="not a model of Llama"):
        accelerate(torch.nn.Linear(1, 1))


def tiny(device, family="llama", **settings):
    """One layer in f32, where any change to the arithmetic stands out."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 24, "vocab_size": 40, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model.to(device)


def tokens_on(device):
    return torch.arange(18, device=device).view(2, 9) * 7 % 40


def results(model, device, **arguments):
    torch.manual_seed(1)
    tokens = tokens_on(device)
    out = model(tokens, **{"labels": tokens, "use_cache": False} | arguments)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(out.loss, weights, allow_unused=True)
    return out.loss, out.logits, out.attentions, out.hidden_states, gradients


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=5e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({}, {"is_causal": False}),
        ({"is_causal": False}, {}),
        ({"attn_implementation": "eager"}, {"output_attentions": True}),
        ({"attention_dropout": 0.5}, {"output_hidden_states": True}),
        ({"hidden_act": "gelu"}, {}),
        ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, {}),
        ({"head_dim": 264}, {}),
        ({"sliding_window": 4}, {"use_cache": True}),
        ({}, {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1]] * 2)}),
        ({}, {"attention_mask": torch.arange(162.0).view(2, 1, 9, 9).sin()}),
        ({}, {"position_bias": torch.arange(162.0).view(1, 2, 9, 9).sin()}),
        ({}, {"num_items_in_batch": torch.tensor(5), "ignore_index": 7}),
        ({}, {"shift_labels": torch.arange(18).view(2, 9)}),
    ],
    ids=lambda values: ",".join(values),
)
def test_settings_and_arguments_mean_what_they_did(device, settings, arguments):
    arguments = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    model = tiny(device, **settings)
    expected = results(model, device, **arguments)
    assert_same(results(accelerate(model), device, **arguments), expected)


FAMILIES = {
    "mistral": {"sliding_window": 16},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"head_dim": 16},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo": {"clip_qkv": 3.0},
    "olmo2": {},
    "olmo3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_it_did(device, family, launched):
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    model = tiny(device, family, **FAMILIES[family], **tokens).train()
    loss, logits, *rest = results(model, device)
    assert_same(results(accelerate(model), device), (loss, logits, *rest))
    gated = "geglu" if family.startswith("gemma") else "swiglu"
    unused = {"swiglu", *["rms_norm"] * (family == "olmo")}  # Its norm has no weight.
    assert launched >= KERNELS - unused | {gated}
    assert_same(results(accelerate(model, logits=False), device), (loss, None, *rest))


def test_a_step_without_logits_means_what_it_did(device):
    theirs = tiny(device, tie_word_embeddings=True).train()
    ours = accelerate(copy.deepcopy(theirs), logits=False)
    for arguments in [
        {"num_items_in_batch": torch.tensor(5), "ignore_index": 7, "output_hidden_states": True},
        {"shift_labels": tokens_on(device).flip(1)},
    ]:
        loss, _, *rest = results(theirs, device, **arguments)
        assert_same(
            results(pickle.loads(pickle.dumps(ours)), device, **arguments), (loss, None, *rest)
        )
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    for model in (ours, theirs):
        model.lm_head.register_forward_hook(double_output)
    assert_same(results(ours, device), results(theirs, device))


@pytest.mark.skipif("LLAMA_CHECKPOINT" not in os.environ, reason="no LLAMA_CHECKPOINT")
def test_real_weights_give_the_same_loss_and_gradients(device):
    """In bf16, Kiln must be about as near to f32 as transformers is."""
    folder = os.environ["LLAMA_CHECKPOINT"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs = theirs.to(device).train()
    ours, exact = accelerate(copy.deepcopy(theirs), logits=False), copy.deepcopy(theirs).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = "A kiln is an oven that fires clay."
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(device)
    losses, gradients = [], []
    for model in (ours, theirs, exact):
        losses.append(model(tokens, labels=tokens, use_cache=False).loss)
        losses[-1].backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    errors = [error(gradient, gradients[2]) for gradient in gradients[:2]]
    print(f"Kiln, bf16, f32: losses {[loss.item() for loss in losses]}, gradients off by {errors}")
    assert error(losses[0], losses[2]) < 0.02
    assert errors[0] < 1.5 * errors[1]


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def double(patch, name):
    patch.setattr(torch.nn.functional, name, doubled(getattr(torch.nn.functional, name)))


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + x[..., :1]


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 2 * result if function is torch.nn.functional.linear else result


def double_output(module, inputs, output):
    return 2 * output if isinstance(module, torch.nn.Linear) else None


def negate_half(module, inputs, tables):
    tables[0][..., 8:] *= -1


def patch_forward(module):
    module.forward = doubled(module.forward)


def full_attention(module, *args, **kwargs):
    return kiln.transformers.sdpa_attention_forward(module, *args, is_causal=False, **kwargs)


# Each takes the model, its layer and pytest's monkeypatch, and may give a hook's handle.
CHANGES = {
    "linear's hook": lambda m, layer, p: layer.mlp.up_proj.register_forward_hook(double_output),
    "linear's pre-hook": lambda m, layer, p: layer.mlp.down_proj.register_forward_pre_hook(
        lambda module, inputs: inputs[0] + 1
    ),
    "backward pre-hook": lambda m, layer, p: layer.mlp.up_proj.register_full_backward_pre_hook(
        lambda module, grads: (2 * grads[0],)
    ),
    "activation's hook": lambda m, layer, p: layer.mlp.act_fn.register_forward_hook(
        lambda module, inputs, output: output + 1
    ),
    "tables' hook": lambda m, layer, p: m.model.rotary_emb.register_forward_hook(negate_half),
    "global hook": lambda m, layer, p: torch.nn.modules.module.register_module_forward_hook(
        double_output
    ),
    "linear's forward": lambda m, layer, p: patch_forward(layer.mlp.gate_proj),
    "MLP's forward": lambda m, layer, p: patch_forward(layer.mlp),
    "norm's forward": lambda m, layer, p: patch_forward(layer.input_layernorm),
    "norm's hook": lambda m, layer, p: layer.post_attention_layernorm.register_forward_hook(
        lambda module, inputs, output: 2 * output
    ),
    "layer's class": lambda m, layer, p: p.setattr(
        llama.LlamaDecoderLayer, "forward", lambda self, x, **_: x
    ),
    "norm's class": lambda m, layer, p: p.setattr(
        llama.LlamaRMSNorm, "forward", doubled(llama.LlamaRMSNorm.forward)
    ),
    "MLP's class": lambda m, layer, p: p.setattr(llama.LlamaMLP, "forward", lambda self, x: x),
    "linear's class": lambda m, layer, p: p.setattr(
        torch.nn.Linear, "forward", doubled(torch.nn.Linear.forward)
    ),
    "attention's class": lambda m, layer, p: p.setattr(
        llama.LlamaAttention, "forward", lambda self, hidden_states, *_, **__: (hidden_states, None)
    ),
    "rotation": lambda m, layer, p: p.setattr(llama, "rotate_half", doubled(llama.rotate_half)),
    "attention function": lambda m, layer, p: p.setitem(
        llama.ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", full_attention
    ),
    "PyTorch's attention": lambda m, layer, p: double(p, "scaled_dot_product_attention"),
    "PyTorch's linear": lambda m, layer, p: double(p, "linear"),
    "PyTorch's loss": lambda m, layer, p: double(p, "cross_entropy"),
    "causality": lambda m, layer, p: setattr(layer.self_attn, "is_causal", False),
    "activation": lambda m, layer, p: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "subclass": lambda m, layer, p: setattr(layer.mlp.up_proj, "__class__", Adapted),
    "weight": lambda m, layer, p: layer.mlp.up_proj._parameters.update(
        weight=layer.mlp.up_proj.weight.detach().as_subclass(Doubling).requires_grad_()
    ),
    "loss": lambda m, layer, p: setattr(m, "loss_function", doubled(m.loss_function)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_hooks_and_patches_still_run(device, change, monkeypatch):
    def changed(before, after):
        model = before(tiny(device))
        with monkeypatch.context() as patch:
            handle = CHANGES[change](model, model.model.layers[0], patch)
            try:
                return results(after(model), device)
            finally:
                if handle:
                    handle.remove()

    def same(model):
        return model

    expected = changed(same, same)
    with pytest.raises(AssertionError):
        assert_same(results(tiny(device), device), expected)
    assert_same(changed(same, accelerate), expected)
    assert_same(changed(accelerate, same), expected)


def test_a_copy_uses_its_own_weights(device, launched):
    model = accelerate(accelerate(tiny(device)))
    expected, file = results(tiny(device), device), io.BytesIO()
    torch.save(model, file)
    copies = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)]
    for weight in model.parameters():
        weight.data.zero_()
    for other in copies:
        launched.clear()
        assert_same(results(other, device), expected)
        assert launched - BACKWARD == {"add_rms_norm"} | KERNELS

    # DataParallel makes such a replica of each module, and gives it that GPU's weights.
    replica = model.model.norm._replicate_for_data_parallel()
    replica.weight = ones = torch.ones(32, device=device)
    assert_same(replica(ones), ones)


@pytest.mark.parametrize("first", [False, True])
def test_offloaded_weights_are_fetched(device, tmp_path, launched, first):
    from accelerate import dispatch_model

    model, tokens = tiny(device), tokens_on(device)
    expected = model(tokens).logits
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "lm_head"), device)
    places |= {"model.layers": "disk", "model.norm": "disk"}
    model = dispatch_model(accelerate(model) if first else model, places, offload_dir=tmp_path)
    assert_same((model if first else accelerate(model))(tokens).logits, expected)
    assert launched >= {"rms_norm", "attention", "swiglu"}


def test_results_keep_their_types_and_the_loss_its_precision(device):
    theirs = tiny(device).bfloat16()
    theirs.model.norm.float()
    ours = accelerate(copy.deepcopy(theirs))
    x = torch.randn(1, 2, 32, device=device).bfloat16()
    assert_same(ours.model.norm(x), theirs.model.norm(x))
    logits, labels = 9 * torch.randn(1, 2, 40, device=device).bfloat16(), tokens_on(device)[:1, :2]
    assert_same(ours.loss_function(logits, labels, 40), theirs.loss_function(logits, labels, 40))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_gives_the_same_tokens(device, cache):
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    model, tokens = tiny(device).eval(), tokens_on(device)
    expected = model.generate(tokens, **options)
    assert torch.equal(accelerate(model).generate(tokens, **options), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_checkpointing_compilation_and_transforms_work_as_before(device):
    def outcomes(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (tokens,), {"labels": tokens}).loss

        torch._dynamo.reset()
        compiled = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
        found = [compiled(model.model.embed_tokens(tokens))]
        found.append(torch.func.grad(loss)(dict(model.named_parameters())))
        model.gradient_checkpointing_enable()
        return *found, results(model, device)

    tokens = tokens_on(device)
    assert_same(outcomes(accelerate(tiny(device))), outcomes(tiny(device)))
