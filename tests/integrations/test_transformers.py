"""Hugging Face's Trainer, its schedulers, and the example that uses them. The model is made here, and is tiny."""

import warnings

import pytest
import torch
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel, SchedulerType, Trainer, TrainingArguments
from transformers.optimization import get_scheduler

from examples import finetune
from optdsl.optim import AdamW, AdamWScheduleFree, Combined, Lamb, Lion, Lookahead
from tests.integrations.stacks import STACKS, backends_used, combined
from tests.support.same_bits import assert_same_bits

TOKENS = torch.randint(40, (24, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def tiny_model(seed=0, words=40):
    torch.manual_seed(seed)
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=words, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    )


def trained(folder, model, resume=None, arguments=None, **how):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        weight_decay=0.1,
        save_steps=3,
        report_to="none",
        disable_tqdm=True,
        **arguments or {},
    )
    trainer = Trainer(model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:2], **how)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(lr_scheduler|optimizer).step")
        trainer.train(resume_from_checkpoint=resume)
    return trainer


def assert_resumes(folder, how, arguments=None, dtype=torch.float32):
    """`how` gives the Trainer's arguments for a model. Returns the resumed optimizer."""
    runs = []
    for seed, resume in enumerate((None, str(folder / "0" / "checkpoint-3"))):
        model = tiny_model(seed).to(dtype)
        runs.append(trained(folder / str(seed), model, resume, arguments, **how(model)))
    assert_same_bits(*([run.model.state_dict(), run.optimizer.state_dict()] for run in runs))
    halfway = GPT2LMHeadModel.from_pretrained(folder / "0" / "checkpoint-3")
    assert not torch.equal(runs[1].model.lm_head.weight, halfway.lm_head.weight)
    optimizer = runs[1].optimizer.optimizer
    assert backends_used(optimizer) == {"c"}
    return optimizer


@pytest.mark.parametrize("stack", STACKS)
def test_an_instance_resumes_bit_for_bit(stack, tmp_path):
    assert_resumes(tmp_path, lambda model: {"optimizers": (STACKS[stack](model.parameters()), None)})


@pytest.mark.parametrize(
    ("rule", "options", "dtype"),
    [
        (Lion, {}, torch.float32),
        (Lamb, {"max_grad_norm": 0.5}, torch.float32),
        (AdamW, {"rounding": "stochastic", "state_dtype": torch.int8}, torch.bfloat16),
        (AdamW, {"rounding": "kahan"}, torch.bfloat16),
    ],
)
def test_a_class_resumes_bit_for_bit(rule, options, dtype, tmp_path):
    how = {"optimizer_cls_and_kwargs": (rule, {"lr": 0.01, **options})}
    optimizer = assert_resumes(tmp_path, lambda model: how, dtype=dtype)
    assert type(optimizer) is rule and [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]


def test_a_factory_resumes_bit_for_bit(tmp_path):
    how = {"optimizer_cls_and_kwargs": (lambda: lambda model: combined(model.parameters()), {})}
    assert isinstance(assert_resumes(tmp_path, lambda model: how), Combined)


def test_a_checkpoint_that_follows_an_evaluation_holds_the_averaged_weights_and_resumes(tmp_path):
    how = {"optimizer_cls_and_kwargs": (AdamWScheduleFree, {"lr": 0.01})}
    optimizer = assert_resumes(tmp_path, lambda model: how, {"eval_strategy": "steps", "eval_steps": 3})
    assert not optimizer.param_groups[0]["train_mode"]


def test_takes_over_a_run_of_torchs_adamw_and_follows_it(tmp_path):
    theirs = trained(tmp_path / "torch", tiny_model(), arguments={"learning_rate": 0.01})
    assert type(theirs.optimizer.optimizer) is torch.optim.AdamW
    how = {"optimizer_cls_and_kwargs": (AdamW, {"lr": 0.01})}
    for resume in (None, str(tmp_path / "torch" / "checkpoint-3")):
        ours = trained(tmp_path / "ours", tiny_model(), resume, **how)
        # Attention ignores the bias of its keys. That gradient is rounding noise, which Adam scales up to a full step.
        weights = [
            {k: v for k, v in run.model.state_dict().items() if "c_attn.bias" not in k} for run in (ours, theirs)
        ]
        torch.testing.assert_close(*weights)


SCHEDULER_OPTIONS = {
    SchedulerType.COSINE_WITH_MIN_LR: {"min_lr_rate": 0.1},
    SchedulerType.COSINE_WARMUP_WITH_MIN_LR: {"min_lr_rate": 0.1},
    SchedulerType.WARMUP_STABLE_DECAY: {"num_decay_steps": 3},
    SchedulerType.REDUCE_ON_PLATEAU: {"patience": 1},
    SchedulerType.GREEDY: {"patience": 1},
}


def scheduled(kind, make):
    params = [torch.linspace(-1, 1, 5).requires_grad_() for _ in range(2)]
    optimizer, rates = make(params), []
    scheduler = get_scheduler(kind, optimizer, 2, 8, SCHEDULER_OPTIONS.get(kind))
    takes_metric = kind in (SchedulerType.REDUCE_ON_PLATEAU, SchedulerType.GREEDY)
    for step in range(8):
        for param in params:
            param.grad = param.detach().cos() - step / 8
        rates.append(optimizer.param_groups[-1]["lr"])
        optimizer.step()
        scheduler.step(*[float(step)] * takes_metric)
    return params, rates


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SchedulerType)
def test_every_scheduler_acts_as_on_torchs_adamw(kind):
    expected, expected_rates = scheduled(kind, lambda params: torch.optim.AdamW(params, lr=0.1))
    assert len(set(expected_rates)) > 1 or kind == SchedulerType.CONSTANT
    for make in (
        lambda params: AdamW(params, lr=0.1, backend="c"),
        lambda params: Lookahead(AdamW(params, lr=0.1), sync_rate=1),
        lambda params: Combined(*(AdamW([param], lr=0.1) for param in params)),
    ):
        params, rates = scheduled(kind, make)
        assert rates == expected_rates
        torch.testing.assert_close(params, expected)


@pytest.fixture
def local_model(tmp_path):
    tokenizer = ByT5Tokenizer(extra_ids=0)  # it needs no vocabulary file
    tokenizer.save_pretrained(tmp_path)
    tiny_model(words=len(tokenizer)).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("the rule is ten lines, and the kernel is written from it. " * 40)
    return [f"--model={tmp_path}", f"--text={tmp_path / 'text.txt'}", "--length=32", "--steps=12"]


def test_the_example_follows_torch(local_model, capsys):
    losses = finetune.main([*local_model, "--lr=0.01"])
    ours, theirs = losses["optdsl.optim.AdamW"], losses["torch.optim.AdamW"]
    assert len(ours) == 12 and ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert "largest difference" in capsys.readouterr().out


def test_the_example_runs_a_rule_that_torch_lacks_and_names_one_that_we_lack(local_model, capsys):
    (losses,) = finetune.main([*local_model, "--optimizer=Lion", "--lr=0.003"]).values()
    assert losses[-1] < losses[0] - 0.5
    with pytest.raises(SystemExit):
        finetune.main([*local_model, "--optimizer=Loin"])
    assert "there is no rule 'Loin'" in capsys.readouterr().err
