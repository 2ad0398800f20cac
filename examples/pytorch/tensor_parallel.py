"""An MLP whose hidden layer is split between processes: on NCCL with a GPU each, else on Gloo.

torchrun --standalone --nproc-per-node 2 examples/pytorch/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn import functional

import cubelet.torch

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
place = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
dist.init_process_group("nccl" if has_gpus else "gloo", device_id=place if has_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()


class SumOverRanks(torch.autograd.Function):
    """Every rank goes on to compute the same loss, so the gradient needs no second sum."""

    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(whole := part.clone())
        return whole

    @staticmethod
    def backward(ctx, grad):
        return grad


torch.manual_seed(0)  # so that every rank starts from the same whole layers
width, hidden = 64, 128 * ranks
x = torch.randn(32, width).to(place)
up = (torch.randn(hidden, width) / width**0.5).to(place).requires_grad_()
down = (torch.randn(width, hidden) / hidden**0.5).to(place).requires_grad_()

# A rank keeps some rows of the first weight, and the same columns of the second.
own = slice(rank * hidden // ranks, (rank + 1) * hidden // ranks)
own_up, own_down = (w.detach().clone().requires_grad_() for w in (up[own], down[:, own]))
activations = functional.gelu(cubelet.torch.linear(x, own_up))
y = SumOverRanks.apply(cubelet.torch.linear(activations, own_down))
y.square().sum().backward()

expected = functional.linear(functional.gelu(functional.linear(x, up)), down)
expected.square().sum().backward()
torch.testing.assert_close(
    [y, own_up.grad, own_down.grad],
    [expected, up.grad[own], down.grad[:, own]],
    rtol=1e-4,
    atol=1e-4,
)
print(f"Rank {rank} of {ranks}, on {place}: the result and its gradients match the whole MLP's")
dist.destroy_process_group()
