import copy

import pytest

import kiln

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("kiln.transformers").accelerate
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def models(request):
    """Kiln's in bf16, and the same weights in f32 on the model's own code."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 200, "head_dim": 64, "vocab_size": 301}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.08)
    ours = transformers.LlamaForCausalLM(config).to(request.param, torch.bfloat16)
    theirs = copy.deepcopy(ours).float()
    return accelerate(ours), theirs


def error(ours, theirs):
    return float((ours.detach().float() - theirs.detach()).norm() / theirs.detach().norm())


@pytest.mark.parametrize("padded", [False, True])
def test_a_training_step_gives_the_same_loss_and_gradients(models, padded):
    tokens = torch.randint(301, (2, 37), device=models[0].device)
    mask = torch.ones_like(tokens)
    mask[0, 30:] = not padded
    losses = []
    for model in models:
        labels = tokens.masked_fill(mask == 0, -100)
        losses.append(model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss)
        losses[-1].backward()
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
    with pytest.raises(kiln.InputError, match="not a Llama"):
        accelerate(torch.nn.Linear(1, 1))
