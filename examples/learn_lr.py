"""Learn AdamW's learning rate by differentiating a validation loss through a short training run.

python examples/learn_lr.py [--rounds 30] [--steps 15]        (needs scikit-learn)
"""

import argparse
import math

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from optdsl.optim import AdamW

Data = tuple[Tensor, Tensor]


def load_data() -> tuple[Data, Data]:
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    return (pixels[:300], labels[:300]), (pixels[300:900], labels[300:900])


def loss_after_training(model: nn.Module, lr: Tensor, steps: int, training: Data, validation: Data) -> Tensor:
    """The validation loss after `steps` updates of the model's weights, as a function of `lr`. The model is kept."""

    def loss(weights: dict[str, Tensor], data: Data) -> Tensor:
        return nn.functional.cross_entropy(torch.func.functional_call(model, weights, data[0]), data[1])

    adamw = AdamW.functional(weight_decay=0.01)
    weights: dict[str, Tensor] = dict(model.named_parameters())
    state = None
    for _ in range(steps):
        weights, state = adamw.step(lr, weights, torch.func.grad(loss)(weights, training), state)
    return loss(weights, validation)


def main(arguments: list[str] | None = None) -> list[tuple[float, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30, help="updates of the learning rate")
    parser.add_argument("--steps", type=int, default=15, help="updates of the weights in each round")
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    training, validation = load_data()
    # Learning the logarithm keeps the rate positive.
    log_lr = torch.tensor(math.log(1e-3), requires_grad=True)
    outer = AdamW([log_lr], lr=0.3, betas=(0.5, 0.99), weight_decay=0.0)

    history = []
    for number in range(args.rounds):
        lr = log_lr.exp()
        loss = loss_after_training(model, lr, args.steps, training, validation)
        (log_lr.grad,) = torch.autograd.grad(loss, log_lr)
        outer.step()
        history.append((lr.item(), loss.item()))
        print(f"round {number:2}: learning rate {lr.item():.4f}, validation loss {loss.item():.3f}")
    return history


if __name__ == "__main__":
    main()
