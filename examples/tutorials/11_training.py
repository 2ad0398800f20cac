"""Training a fused tile kernel in PyTorch, with no backward code.

The kernel is a whole layer, silu(x @ weight.T + bias). With `backward="auto"`, Cubelet derives the
gradients of all three inputs from it. What it could not derive would be an error, never a zero.
"""

import torch

import cubelet as cl
import cubelet.torch

ROWS, COLUMNS, DEPTH = 64, 32, 32


@cl.kernel
def layer(x: cl.Tensor, weight: cl.Tensor, bias: cl.Tensor, out: cl.Tensor):
    i, j = cl.CUBE_POS_Y, cl.CUBE_POS_X
    inputs, weights = x.tiles((ROWS, DEPTH)), weight.tiles((COLUMNS, DEPTH))
    total = cl.tile((ROWS, COLUMNS), cl.f32, fill=0)
    for k in range(inputs.shape[1]):
        total += inputs[i, k] @ weights[j, k].T
    total += bias.tiles(COLUMNS)[j]
    out.tiles((ROWS, COLUMNS))[i, j] = total * cl.sigmoid(total)


def allocate(x, weight, bias):
    return x.new_empty(x.shape[0], weight.shape[0])


def launch(kernel, x, weight, bias):
    """The backward kernel gets the same cubes."""
    return kernel.cubes((cl.ceil_div(weight.shape[0], COLUMNS), cl.ceil_div(x.shape[0], ROWS)))


fused = cubelet.torch.operator(layer, backward="auto", allocate=allocate, launch=launch)


def unfused(x, weight, bias):
    return torch.nn.functional.silu(x @ weight.T + bias)


def train(forward):
    """Teaches a layer to imitate another, and gives the loss at each step."""
    torch.manual_seed(0)
    place = "cuda" if cl.device().name.startswith("cuda") else "cpu"
    x, teacher = torch.randn(100, 24, device=place), torch.randn(40, 24, device=place) / 4
    wanted = unfused(x, teacher, 0.5)
    weight, bias = torch.zeros_like(teacher), torch.zeros(40, device=place)
    parameters, losses = (weight.requires_grad_(), bias.requires_grad_()), []
    for _ in range(15):
        loss = (forward(x, weight, bias) - wanted).square().mean()
        # `x` needs no gradient, so the derived kernel leaves out the product that would give it.
        loss.backward()
        with torch.no_grad():
            for parameter in parameters:
                parameter -= 25 * parameter.grad
                parameter.grad = None
        losses.append(loss.item())
    return losses


ours, theirs = train(fused), train(unfused)
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
assert ours[-1] < ours[0] / 20

print(f"The loss fell from {ours[0]:.3f} to {ours[-1]:.3f} on {cl.device()}, as in PyTorch.")
