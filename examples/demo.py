"""Trains a small transformer on Python's own help text with a generated AdamW, and times its step beside torch's.

Run it with `make demo`, or with `python examples/demo.py [--steps N]`.
"""

import argparse
import statistics
import sys
import time
from pydoc_data.topics import topics

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional

from optdsl.optim import AdamW

CHARACTERS, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 128, 48, 160, 4, 3, 16
SETTINGS = {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
REPORTS = 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    """Returns the loss of predicting each character of some windows of text from those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Parameter(0.1 * torch.randn(CHARACTERS, WIDTH))
        self.places = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS)
        )

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.layers(functional.embedding(windows[:, :-1], self.characters) + self.places)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def read_text() -> tuple[Tensor, Tensor]:
    """Windows to train on, and others that are held out."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    text = " ".join(" ".join(paragraphs).split()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows))]
    return windows[96:], windows[:96]


def weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return optimizer.param_groups[0]["params"]


def train(steps: int) -> None:
    torch.manual_seed(0)
    training, held_out = read_text()
    model = Transformer()
    ours = AdamW(model.parameters(), **SETTINGS)
    # torch's optimizers get the same gradients, on copies of the weights.
    optimizers = {"optdsl AdamW": ours}
    for title, options in {"torch.optim.AdamW": {}, "torch.optim.AdamW(fused=True)": {"fused": True}}.items():
        optimizers[title] = torch.optim.AdamW([p.detach().clone() for p in weights(ours)], **SETTINGS, **options)
    seconds: dict[str, list[float]] = {title: [] for title in optimizers}

    def report(step: int) -> None:
        with torch.no_grad():
            print(f"step {step:4}   held-out loss {model(held_out):.3f}", flush=True)

    size = sum(p.numel() for p in model.parameters())
    print(f"Training {size:,} parameters on {training.numel():,} characters of Python's help text\n")
    report(0)
    with Progress(console=Console(), transient=True, disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("compiling the kernel", total=steps)
        for step in range(1, steps + 1):
            ours.zero_grad()
            loss = model(training[torch.randint(len(training), (BATCH,))])
            loss.backward()
            turn = step % len(optimizers)  # whoever goes first finds the gradients in the cache
            for title in [*optimizers][turn:] + [*optimizers][:turn]:
                optimizer = optimizers[title]
                optimizer.param_groups[0]["lr"] = SETTINGS["lr"] * min(10 * step / steps, 1.1 - step / steps, 1)
                for copy, param in zip(weights(optimizer), weights(ours), strict=True):
                    copy.grad = param.grad
                start = time.perf_counter()
                optimizer.step()
                seconds[title].append(time.perf_counter() - start)
            progress.update(task, advance=1, description=f"training loss {loss.item():.3f}")
            if step % max(steps // REPORTS, 1) == 0 or step == steps:
                report(step)

    print(f"\nBack end used: {', '.join(sorted(ours.backends_used))}. Threads: {torch.get_num_threads()}. Median step:")
    for title, times in seconds.items():
        print(f"  {title:30}{1e3 * statistics.median(times):7.2f} ms")
    pairs = zip(weights(ours), weights(optimizers["torch.optim.AdamW"]), strict=True)
    print(f"Largest difference from torch's weights: {max((a.detach() - b).abs().max() for a, b in pairs):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small transformer with a generated AdamW.")
    parser.add_argument("--steps", type=int, default=320, help="steps of training (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    train(arguments.steps)
