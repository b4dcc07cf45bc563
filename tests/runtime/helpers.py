"""A few parameters with fixed gradients, and what a correct Lion does with them."""

import torch


def make_params(shapes=((5, 7), (9,)), dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(device, dtype)
    return params


def assert_a_correct_step(lion, backends):
    """A first step of Lion moves each weight by `lr` against its gradient's sign."""
    (group,) = lion.param_groups
    expected = [param.detach() - group["lr"] * param.grad.sign() for param in group["params"]]
    lion.step()
    torch.testing.assert_close(group["params"], expected, rtol=0, atol=0)
    assert lion.backends_used == backends
