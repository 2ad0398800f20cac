"""Run by `torchrun`. Each rank has half of a batch, and must get the gradients of all of it."""

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import cubelet.torch as ct

from .families import assert_same, batch, loss_and_gradients, plain_model


def accelerated(model):
    return ct.accelerate(model, everywhere=True, fused_loss=True)


def sharded(model):
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for module in *model.model.layers, model.lm_head, model:
        fully_shard(module, mesh=mesh)
    return model


distributed.init_process_group("gloo")
plain, inputs = plain_model("mistral"), batch("mistral")
expected = loss_and_gradients(plain, inputs)
own = {name: x.chunk(2)[distributed.get_rank()] for name, x in inputs.items()}
for wrap in (
    lambda model: DistributedDataParallel(accelerated(model)),
    lambda model: sharded(accelerated(model)),
    lambda model: accelerated(sharded(model)),
):
    wrapped = wrap(model := plain_model("mistral"))
    result = wrapped(**own)
    result.loss.backward()
    assert result.logits is None and ct.coverage(model) == {}, ct.coverage(model)
    distributed.all_reduce(total := result.loss.detach())
    found = {"loss": total / 2}
    for name, x in model.named_parameters():
        found[name] = x.grad if type(x.grad) is torch.Tensor else x.grad.full_tensor()
    assert_same(found, expected)
    print("agrees", flush=True)
distributed.destroy_process_group()
