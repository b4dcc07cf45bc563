"""Train a digit classifier with Lookahead(RaLars) under a one-cycle schedule, stop it, resume it, and plot the run.

python examples/digits.py [--epochs 12] [--output digits_run]        (needs scikit-learn and matplotlib)
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from optdsl.optim import RaLars
from optdsl.optim.lr_scheduler import OneCycleScheduler
from optdsl.optim.wrapper import Lookahead

BATCH_SIZE = 64
Data = tuple[Tensor, Tensor]


def load_data() -> tuple[Data, Data]:
    """scikit-learn's 1,797 digits of 8 by 8 pixels, as a training set and a test set."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    train, test = train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=digits.target)
    return (images[train], labels[train]), (images[test], labels[test])


class Run:
    """Everything that a checkpoint must hold."""

    def __init__(self, data: Data, epochs: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        self.data = data
        self.steps_per_epoch = len(data[1]) // BATCH_SIZE
        self.total_steps = epochs * self.steps_per_epoch
        self.model = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )
        self.optimizer = Lookahead(RaLars(self.model.parameters(), lr=0.1, weight_decay=1e-4))
        self.scheduler = OneCycleScheduler(self.optimizer, self.total_steps)
        self.history: dict[str, list[float]] = {"loss": [], "learning rate": [], "momentum": []}

    def batch(self, step: int) -> Data:
        # The order depends only on the step, so a resumed run sees the same batches.
        epoch, position = divmod(step, self.steps_per_epoch)
        order = torch.randperm(len(self.data[1]), generator=torch.Generator().manual_seed(epoch))
        chosen = order[position * BATCH_SIZE : (position + 1) * BATCH_SIZE]
        return self.data[0][chosen], self.data[1][chosen]

    def train(self, until: int) -> None:
        for step in range(len(self.history["loss"]), until):
            images, labels = self.batch(step)
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(images), labels)
            loss.backward()
            group = self.optimizer.param_groups[0]
            self.history["loss"].append(loss.item())
            self.history["learning rate"].append(group["lr"])
            self.history["momentum"].append(group["betas"][0])
            self.optimizer.step()
            self.scheduler.step()

    @torch.no_grad()
    def accuracy(self, data: Data) -> float:
        with self.optimizer.slow_weights():
            return (self.model(data[0]).argmax(1) == data[1]).float().mean().item()

    def save(self, path: Path) -> None:
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler")}
        torch.save(parts | {"history": self.history}, path)

    def load(self, path: Path) -> None:
        checkpoint = torch.load(path, weights_only=True)
        for name in ("model", "optimizer", "scheduler"):
            getattr(self, name).load_state_dict(checkpoint[name])
        self.history = checkpoint["history"]


def plot(history: dict[str, list[float]], stop: int, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 6), layout="constrained")
    panels = figure.subplots(len(history), sharex=True)
    for panel, (name, values) in zip(panels, history.items(), strict=True):
        panel.plot(values, linewidth=1.2)
        panel.axvline(stop, color="gray", linestyle="--", linewidth=1, label="stopped and resumed")
        panel.set_ylabel(name)
        panel.grid(alpha=0.3)
    panels[0].set(title=title, yscale="log")
    panels[0].legend()
    panels[-1].set_xlabel("step")
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> Run:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--output", type=Path, default=Path("digits_run"), help="folder for the checkpoint and plot")
    args = parser.parse_args(arguments)
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    args.output.mkdir(parents=True, exist_ok=True)
    training_set, test_set = load_data()

    run = Run(training_set, args.epochs)
    # One step past a synchronisation, so that the fast and the slow weights differ.
    stop = run.total_steps // 2 // run.optimizer.sync_period * run.optimizer.sync_period + 1
    run.train(until=stop)
    run.save(args.output / "checkpoint.pt")
    print(f"stopped after step {stop}: test accuracy {run.accuracy(test_set):.1%}")

    # Another seed: all that the second half knows comes from the file.
    run = Run(training_set, args.epochs, seed=1)
    run.load(args.output / "checkpoint.pt")
    run.train(until=run.total_steps)
    result = f"test accuracy {run.accuracy(test_set):.1%}"
    plot(run.history, stop, f"Lookahead(RaLars) on digits: {result}", args.output / "digits.png")
    print(f"resumed to step {run.total_steps}: {result}; see {args.output / 'digits.png'}")
    return run


if __name__ == "__main__":
    main()
