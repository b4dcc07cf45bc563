"""Fine-tune a language model in Hugging Face's Trainer, beside the torch.optim class of the same name if there is one.

python examples/finetune.py [--optimizer AdamW] [--model distilbert/distilgpt2] [--text FILE] [--steps 20]
(needs transformers and accelerate; the default model is a download of 350 MB)
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

import optdsl.optim

Examples = list[dict[str, torch.Tensor]]


def cut_up(text: str, options: argparse.Namespace) -> Examples:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and one example takes {options.length}")
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]


def finetune(optimizer: type[torch.optim.Optimizer], examples: Examples, options: argparse.Namespace) -> list[float]:
    """The loss of each step. The seed fixes the batches and the dropout, so only the optimizer differs between runs."""
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            weight_decay=0.01,
            warmup_steps=options.steps // 10,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            train_dataset=examples,
            optimizer_cls_and_kwargs=(optimizer, {"lr": options.lr}),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--optimizer", default="AdamW", help="a rule in optdsl.optim that takes vectors too")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="what to train on (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in an example")
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args(argv)
    if not hasattr(getattr(optdsl.optim, options.optimizer, None), "functional"):
        parser.error(f"there is no rule {options.optimizer!r}; `optdsl list` names them")

    examples = cut_up(options.text.read_text("utf-8") if options.text else "\n".join(topics.values()), options)
    losses = {
        f"{library.__name__}.{options.optimizer}": finetune(getattr(library, options.optimizer), examples, options)
        for library in (optdsl.optim, torch.optim)
        if hasattr(library, options.optimizer)
    }
    print("step", *(f"{name:>24}" for name in losses))
    rows = list(zip(*losses.values(), strict=True))
    for step, row in enumerate(rows, 1):
        print(f"{step:4}", *(f"{loss:24.6f}" for loss in row))
    if len(losses) == 2:
        print(f"largest difference: {max(abs(ours - theirs) for ours, theirs in rows):.1e}")
    return losses


if __name__ == "__main__":
    main()
