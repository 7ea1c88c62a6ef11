"""A product whose inner axis is shared out among ranks: `torchrun --nproc-per-node N THIS_FILE`.

Kiln launches on PyTorch's current stream, so NCCL's sum follows it with no wait on the host. With
no GPU, the simulator computes and Gloo sums.
"""

import os

import torch
import torch.distributed as dist

import kiln

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # Every rank makes the same operands, and takes its own part of them.
size = 4096 if on_gpu else 128
a, b = (torch.randn(size, size).to(device, torch.bfloat16) for _ in range(2))
product = kiln.library.matmul(a.tensor_split(ranks, 1)[rank], b.tensor_split(ranks, 0)[rank])
dist.all_reduce(product)

expected = a.float() @ b.float()
error = float((product - expected).norm() / expected.norm())
dist.destroy_process_group()
if error > 0.01:
    raise SystemExit(f"rank {rank}: the error is {error}")
if rank == 0:
    print(f"{ranks} ranks on {device.type}: relative error {error:.4f}")
