"""Trains a small Llama on Kiln's kernels over several ranks, and checks it against one process.

torchrun --nproc-per-node 2 distributed_training.py [ddp] [fsdp] [tensor]

With no GPU, the simulator computes and Gloo communicates.
"""

import copy
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from kiln.transformers import accelerate


def ddp(model: Any, mesh: Any) -> Any:
    """Each rank has the whole model, and its own sequences."""
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model: Any, mesh: Any) -> Any:
    """Likewise, but a rank keeps only its share of the weights between layers."""
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor(model: Any, mesh: Any) -> Any:
    """Each rank has some of the heads and of the MLP's columns, and all the sequences."""
    columns = ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]
    plan = {f"{name}_proj": ColwiseParallel() for name in columns}
    plan |= {f"{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def train(model: Any, tokens: Any) -> Any:
    # Tensor parallelism mixes DTensors with plain weights, which one batched update cannot take.
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), []
    for _ in range(3):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    sizes = {"hidden_size": 32 * ranks, "intermediate_size": 24 * ranks, "vocab_size": 50}
    heads = {"num_attention_heads": 2 * ranks, "num_key_value_heads": ranks}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=2, initializer_range=0.1)
    model = transformers.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(50, (2 * ranks, 9)).to(device)
    expected = train(copy.deepcopy(model), tokens)

    ways = {way.__name__: way for way in (ddp, fsdp, tensor)}
    for name in sys.argv[1:] or ways:
        # Accelerate first, and distribute after.
        spread = ways[name](accelerate(copy.deepcopy(model), logits=False), mesh)
        losses = train(spread, tokens if name == "tensor" else tokens.chunk(ranks)[rank])
        dist.all_reduce(losses)
        torch.testing.assert_close(losses / ranks, expected, rtol=1e-4, atol=0)
        if rank == 0:
            print(f"{name}: {ranks} ranks give one process's losses, {expected.tolist()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # PyTorch's caches keep the mesh, and so Gloo's threads. One that frees a tensor while Python
    # shuts down aborts the process, so the shutdown is skipped.
    sys.stdout.flush()
    os._exit(0)
