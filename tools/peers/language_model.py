"""Times `transformers` on a Llama with random weights, beside examples/llama and kiln.transformers.

python3 tools/peers/language_model.py decode|prefill|train FOLDER     FOLDER has the model's config.json
"""

import argparse
import copy
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parents[2] / "build/python"))


def make_model(folder: str, **changes: int) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def milliseconds(*actions: Callable[[], object], runs: int = 1) -> list[float]:
    """Each action's median, over alternating rounds, of which the first two warm up."""
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(7):
        for action, times in zip(actions, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(runs):
                action()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e3 / runs)
    return [statistics.median(times[2:]) for times in samples]


def random_tokens(model: Any, length: int) -> Any:
    return torch.randint(model.config.vocab_size, (1, length), device="cuda")


class OwnCache:
    """One layer's part of a cache, so that all layers can share one compiled function."""

    def __init__(self, part: Any) -> None:
        self.part = part

    def update(self, keys: Any, values: Any, *_: Any) -> Any:
        return self.part.update(keys, values)


def compile_layers(model: Any, cache: Any = None) -> None:
    """This takes seconds, where compiling the whole model takes minutes."""
    compiled = torch.compile(type(model.model.layers[0]).forward, dynamic=False, fullgraph=True)

    def forward(layer: Any, own: OwnCache | None, *args: Any, **kwargs: Any) -> Any:
        return compiled(layer, *args, **kwargs | {"past_key_values": own})

    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = 0
        own = None if cache is None else OwnCache(cache.layers[index])
        layer.forward = functools.partial(forward, layer, own)


def decode(folder: str, length: int) -> None:
    model = make_model(folder).eval().requires_grad_(False)
    cache = transformers.StaticCache(model.config, max_cache_len=length + 256)
    token = model(random_tokens(model, length), past_key_values=cache).logits[:, -1:].argmax(-1)
    compile_layers(model, cache)

    def step() -> None:
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    (taken,) = milliseconds(graph.replay, runs=16)
    print(f"transformers, compiled, in a CUDA graph: decode {taken:.3f} ms a token")


def prefill(folder: str, length: int) -> None:
    model = make_model(folder).eval().requires_grad_(False)
    tokens = random_tokens(model, length)
    for name in ("eager", "compiled"):
        if name == "compiled":
            compile_layers(model)
        (taken,) = milliseconds(lambda: model(tokens, use_cache=False, logits_to_keep=1))
        print(f"transformers, {name}: prefill {taken:.3f} ms", flush=True)


def train(folder: str, length: int) -> None:
    from kiln.transformers import accelerate

    theirs = make_model(folder, num_hidden_layers=4).train()
    ours, tokens = accelerate(copy.deepcopy(theirs)), random_tokens(theirs, length)

    def step(model: Any) -> Any:
        model.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()

    times = milliseconds(lambda: step(ours), lambda: step(theirs))
    print(f"forward and backward: Kiln {times[0]:.2f} ms, eager {times[1]:.2f} ms")
    print(f"loss: Kiln {step(ours):.4f}, eager {step(theirs):.4f}")
    pairs = zip(ours.parameters(), theirs.parameters(), strict=True)
    worst = max((a.grad - b.grad).float().norm() / b.grad.float().norm() for a, b in pairs)
    print(f"the gradients' largest relative difference: {worst:.4f}")


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (decode, prefill, train)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("folder")
    parser.add_argument("--length", type=int, default=4096, help="of the prompt")
    request = parser.parse_args()
    modes[request.mode](request.folder, request.length)
