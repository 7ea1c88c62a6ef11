"""Times a Llama with random weights: transformers, examples/llama and kiln.transformers."""

import argparse
import copy
import importlib
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from harness import BUILD, measure
from harness.results import Results


def make_model(folder: str, **changes: int) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def milliseconds(*actions: measure.Run) -> list[float]:
    measure.host_cycles = 0  # A model's users wait for the host too.
    for action in actions:
        action()
    seconds = measure.race({str(i): [action] for i, action in enumerate(actions)}, rounds=7)
    return [1e3 * taken for taken in seconds.values()]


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
    times = milliseconds(lambda: library.copy(x, out=y), lambda: y.copy_(x))
    return float(2 * x.nbytes / min(times) / 1e6)


def decode(folder: str, length: int, results: Results) -> None:
    model = make_model(folder).eval().requires_grad_(False)
    cache = transformers.StaticCache(model.config, max_cache_len=length + 128)
    token = model(random_tokens(model, length), past_key_values=cache).logits[:, -1:].argmax(-1)

    def advance() -> None:
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    (theirs,) = milliseconds(compiled(advance))
    _, ours, rate = kiln_figures(folder, length)
    case = f"{Path(folder).name}: a token, after {length}"
    results.add(case, ours / 1e3, "torch.compile", theirs / 1e3, of_a_copy=rate / copy_bandwidth())


def prefill(folder: str, length: int, results: Results) -> None:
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
        case = f"{Path(folder).name}: a prompt of {length}"
        results.add(case, ours / 1e3, "torch.compile", theirs / 1e3)


def train(folder: str, length: int, results: Results) -> None:
    from kiln.transformers import accelerate

    theirs = make_model(folder, num_hidden_layers=4).train()
    ours, tokens = accelerate(copy.deepcopy(theirs)), random_tokens(theirs, length)

    def step(model: Any) -> Any:
        model.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()

    times = milliseconds(lambda: step(ours), lambda: step(theirs))
    case = f"{Path(folder).name}: training four layers on {length} tokens"
    results.add(case, times[0] / 1e3, "eager", times[1] / 1e3)
    exact = copy.deepcopy(theirs).float()
    print(f"loss: Kiln {step(ours):.4f}, eager {step(theirs):.4f}, in f32 {step(exact):.4f}")
    for name, model in (("Kiln", ours), ("eager", theirs)):
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        worst = max((a.grad - b.grad).norm() / b.grad.norm() for a, b in pairs)
        print(f"{name}: the largest relative error of a gradient, against f32, is {worst:.4f}")


def liger(folder: str, length: int, results: Results) -> None:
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
    more = {}
    for prefix, model in (("", ours), ("baseline_", theirs)):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        more[f"{prefix}loss"] = float(step(model))
        more[f"{prefix}gigabytes"] = (torch.cuda.max_memory_allocated() - before) / 1e9
    case = f"{Path(folder).name}: training on four sequences of {length}"
    results.add(case, times[0] / 1e3, "Liger", times[1] / 1e3, **more)


def main(parser: argparse.ArgumentParser, words: list[str]) -> None:
    modes = {mode.__name__: mode for mode in (decode, prefill, train, liger)}
    parser.add_argument("mode", choices=modes)
    parser.add_argument("folder", help="with the model's config.json")
    parser.add_argument("--length", type=int, default=4096, help="of the prompt")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    request = parser.parse_args(words)
    modes[request.mode](
        request.folder, request.length, Results(request.json, measure.device_name())
    )
