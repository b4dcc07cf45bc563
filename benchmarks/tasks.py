"""The problems on which `benchmarks.losses` compares storage formats."""

import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

PRETRAINED = "EleutherAI/pythia-14m"
_HELD_OUT = 256  # windows of text


@dataclass(frozen=True)
class Problem:
    model: nn.Module  # from a batch to its loss
    batches: Tensor
    held_out: list[Tensor]


@dataclass(frozen=True)
class Task:
    make: Callable[[int], Problem]  # from the number of steps; it draws from torch's generator
    steps: int
    rates: dict[str, float]  # by rule


class LanguageModel(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def get_output_embeddings(self) -> nn.Module:
        return self.network.get_output_embeddings()

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.network(windows[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@cache
def _windows(text: str, length: int) -> tuple[Tensor, Tensor]:
    """The tokens that occur in the text, and its windows as places among those. The other rows would never be hit."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(PRETRAINED).backend_tokenizer.encode(" ".join(text.split())).ids
    vocabulary, places = torch.tensor(tokens).unique(return_inverse=True)
    windows = places.unfold(0, length + 1, length + 1)
    return vocabulary, windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def _language_problem(network: nn.Module, windows: Tensor, steps: int, batch: int) -> Problem:
    held_out, training = windows[:_HELD_OUT], windows[_HELD_OUT:]
    epochs = [torch.randperm(len(training)) for _ in range(-(-steps * batch // len(training)))]
    order = torch.cat(epochs)[: steps * batch].view(steps, batch)
    return Problem(LanguageModel(network), training[order], list(held_out.split(32)))


def pretrain(steps: int) -> Problem:
    """Two layers of the pretrained model's architecture, from scratch, on the source of Python's library."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
    vocabulary, windows = _windows("".join(path.read_text("utf-8") for path in sources), 32)
    config = AutoConfig.from_pretrained(PRETRAINED, num_hidden_layers=2, vocab_size=len(vocabulary))
    return _language_problem(AutoModelForCausalLM.from_config(config, dtype=torch.float32), windows, steps, 4)


def finetune(steps: int) -> Problem:
    """The pretrained model on Python's help text."""
    from transformers import AutoModelForCausalLM

    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    vocabulary, windows = _windows(" ".join(paragraphs), 32)
    network = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    for table in (network.get_input_embeddings(), network.get_output_embeddings()):
        table.weight = nn.Parameter(table.weight.detach()[vocabulary])
    return _language_problem(network, windows, steps, 4)


class Table(nn.Module):
    """Learns a hidden table from noisy looks at its rows. Held out, the loss is the error of all rows alike."""

    def __init__(self, rows: int, cols: int) -> None:
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(torch.zeros(rows, cols), freeze=False)
        self.hidden = torch.randn(rows, cols) * torch.randn(cols).mul(0.5).exp()  # columns differ in size

    def forward(self, index: Tensor) -> Tensor:
        wanted = self.hidden[index]
        return functional.mse_loss(self.rows(index), wanted + 0.3 * torch.randn_like(wanted) * self.training)


def table(steps: int) -> Problem:
    """Rows are hit as words are, by Zipf's law: the last of 2,048 about once in 260 steps."""
    model, frequencies = Table(2048, 128), 1 / torch.arange(1, 2049)
    return Problem(model, frequencies.multinomial(64 * steps, True).view(steps, 64), [torch.arange(2048)])


TASKS = {
    "pretrain": Task(pretrain, 3000, {"AdamW": 2e-3, "Lion": 2e-4, "Muon": 5e-3}),
    "finetune": Task(finetune, 400, {"AdamW": 7e-5, "Lion": 1e-5, "Muon": 3e-4}),
    "table": Task(table, 3000, {"AdamW": 5e-2}),
}
