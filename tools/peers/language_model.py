"""Times `transformers` on a Llama with random weights, beside examples/llama and kiln.transformers.

python3 tools/peers/language_model.py decode|prefill|train|liger FOLDER_OF_CONFIG_JSON
"""

import argparse
import copy
import importlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

BUILD = Path(__file__).resolve().parents[2] / "build"
sys.path.append(str(BUILD / "python"))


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


def compiled(action: Callable[[], object]) -> Any:
    """Replays one CUDA graph, which leaves less for the host than "reduce-overhead" does."""
    step = torch.compile(action, dynamic=False, fullgraph=True)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def kiln_figures(folder: str, length: int) -> list[float]:
    """Milliseconds for the prompt and for a token, and GB/s of weights."""
    command = [str(BUILD / "bin/llama"), folder, "--benchmark", str(length)]
    printed = subprocess.check_output(command, text=True)
    return [float(number) for number in re.findall(r"([\d.]+) (?:ms|GB/s)", printed)]


def copy_bandwidth() -> float:
    """GB/s read and written, by the faster of Kiln's kernel and PyTorch's."""
    from kiln import library

    x = torch.randn(1 << 29, device="cuda", dtype=torch.bfloat16)
    y = torch.empty_like(x)
    times = milliseconds(lambda: library.copy(x, out=y), lambda: y.copy_(x), runs=20)
    return float(2 * x.nbytes / min(times) / 1e6)


def decode(folder: str, length: int) -> None:
    model = make_model(folder).eval().requires_grad_(False)
    cache = transformers.StaticCache(model.config, max_cache_len=length + 128)
    token = model(random_tokens(model, length), past_key_values=cache).logits[:, -1:].argmax(-1)

    def advance() -> None:
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    (theirs,) = milliseconds(compiled(advance), runs=16)
    _, ours, rate = kiln_figures(folder, length)
    print(f"decode: Kiln {ours:.3f} ms, compiled {theirs:.3f} ms, {theirs / ours:.2f}x")
    copying = copy_bandwidth()
    print(f"weights at {rate:.0f} GB/s, a copy at {copying:.0f} GB/s, {rate / copying:.2f}x")


def prefill(folder: str, length: int) -> None:
    model = make_model(folder).eval().requires_grad_(False)
    tokens = random_tokens(model, length)
    # While it is compiled, the model would make a mask, and so lose PyTorch's fastest attention.
    transformers.models.llama.modeling_llama.create_causal_mask = lambda **_: None

    def forward() -> Any:
        return model(tokens, use_cache=False, logits_to_keep=1).logits.argmax(-1)

    replay = compiled(forward)
    for _ in range(2):  # Each side runs after the other.
        (theirs,) = milliseconds(replay)
        ours = kiln_figures(folder, length)[0]
        print(f"prefill: Kiln {ours:.2f} ms, compiled {theirs:.2f} ms, {theirs / ours:.2f}x")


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
    speedup = times[1] / times[0]
    print(f"forward and backward: Kiln {times[0]:.2f} ms, eager {times[1]:.2f} ms, {speedup:.2f}x")
    exact = copy.deepcopy(theirs).float()
    print(f"loss: Kiln {step(ours):.4f}, eager {step(theirs):.4f}, in f32 {step(exact):.4f}")
    for name, model in (("Kiln", ours), ("eager", theirs)):
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        worst = max((a.grad - b.grad).norm() / b.grad.norm() for a, b in pairs)
        print(f"{name}: the largest relative error of a gradient, against f32, is {worst:.4f}")


def liger(folder: str, length: int) -> None:
    """A step on four sequences, beside Liger's. Neither holds the logits."""
    from kiln.transformers import accelerate

    theirs = make_model(folder).train()
    ours = accelerate(copy.deepcopy(theirs), logits=False)
    tokens = random_tokens(theirs, 4 * length).view(4, length)
    # Liger replaces this for all models, and Kiln's would then use it too.
    llama = transformers.models.llama.modeling_llama
    rotations = {ours: llama.apply_rotary_pos_emb}
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=theirs)
    rotations[theirs] = llama.apply_rotary_pos_emb

    def step(model: Any) -> Any:
        llama.apply_rotary_pos_emb = rotations[model]
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    times = milliseconds(lambda: step(ours), lambda: step(theirs))
    for name, model, taken in zip(("Kiln", "Liger"), (ours, theirs), times, strict=True):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        loss = step(model)
        peak = (torch.cuda.max_memory_allocated() - before) / 1e9
        print(f"{name}: {taken:.1f} ms, {peak:.2f} GB beyond the weights, loss {loss:.4f}")
    print(f"{times[1] / times[0]:.3f}x on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (decode, prefill, train, liger)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("folder")
    parser.add_argument("--length", type=int, default=4096, help="of the prompt")
    request = parser.parse_args()
    modes[request.mode](request.folder, request.length)
