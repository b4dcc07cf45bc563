"""Accelerate and Lightning: trained, stopped and resumed."""

import copy

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from optdsl.optim import SAM, AdamW, AdamWScheduleFree, Lookahead, step_in_backward
from tests.integrations.stacks import STACKS, backends_used
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings(
    "error:.*lr_scheduler.step", "error:Seems like `optimizer.step", "ignore:::lightning"
)
BATCHES = list(torch.randn(6, 4, 64, generator=torch.Generator().manual_seed(0)))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


def loss_of(model, batch):
    return (model(batch).float() - batch[:, :2]).square().mean()


def accelerated(make, *, seed=0, load=None, save=None, epochs=2):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network(seed)
    optimizer = make(model.parameters())
    model, prepared, scheduler = accelerator.prepare(model, optimizer, StepLR(optimizer, 2, 0.5))
    if load:
        accelerator.load_state(load)
    for _ in range(epochs):
        prepared.train()
        for batch in BATCHES:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                prepared.step()
                scheduler.step()
                prepared.zero_grad()
        prepared.eval()
    if save:
        accelerator.save_state(save)
    return model, optimizer


@pytest.mark.parametrize("stack", STACKS)
def test_accelerate_resumes_bit_for_bit(stack, tmp_path):
    stopped, _ = accelerated(STACKS[stack], epochs=1, save=tmp_path)
    resumed, unbroken = accelerated(STACKS[stack], seed=1, epochs=1, load=tmp_path), accelerated(STACKS[stack])
    assert_same_bits(*([part.state_dict() for part in run] for run in (resumed, unbroken)))
    assert not torch.equal(resumed[0][0].weight, stopped[0].weight)
    assert backends_used(resumed[1]) == {"c"}


def test_accelerate_follows_torch():
    ours, theirs = (accelerated(lambda p, make=make: make(p, lr=0.01))[0] for make in (AdamW, torch.optim.AdamW))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("stack", ["AdamW", "Lookahead", "Combined"])
def test_accelerate_sees_a_step_that_overflowed(stack):
    accelerator, model = Accelerator(cpu=True), network()
    accelerator.scaler = torch.amp.GradScaler("cpu")  # Accelerate makes one only for an accelerator
    optimizer = accelerator.prepare(STACKS[stack](model.parameters()))
    for factor in (1, torch.inf, 1):
        accelerator.backward(loss_of(model, BATCHES[0]) * factor)
        optimizer.step()
        optimizer.zero_grad()
        assert accelerator.optimizer_step_was_skipped == (factor != 1)
    assert optimizer.state[model[0].weight]["step"] == 2


def test_accelerate_with_step_in_backward():
    results = []
    for early in (True, False):
        accelerator, model = Accelerator(cpu=True), network()
        optimizer = AdamW(model.parameters())
        if early:
            step_in_backward(optimizer)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, StepLR(optimizer, 2, 0.5))
        for batch in BATCHES:
            accelerator.backward(loss_of(model, batch))
            assert (model[0].weight.grad is None) == early
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    assert_same_bits(*results)


class Module(lightning.LightningModule):
    def __init__(self, make, seed=0):
        super().__init__()
        self.model, self.make = network(seed), make

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": StepLR(optimizer, 2, 0.5), "interval": "step"}}


def fit(module, epochs=2, load=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, num_sanity_val_steps=0, **quiet, **options)
    loader = DataLoader(BATCHES, batch_size=None)
    trainer.fit(module, loader, loader if hasattr(module, "validated") else None, ckpt_path=load, weights_only=True)
    return trainer


def end_of(trainer):
    return [trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict()]


@pytest.mark.parametrize("stack", STACKS)
def test_lightning_resumes_bit_for_bit(stack, tmp_path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "precision": "bf16-mixed"}
    stopped = fit(Module(STACKS[stack]), epochs=1, **options)
    stopped.save_checkpoint(tmp_path / "stopped.ckpt")
    resumed = fit(Module(STACKS[stack], seed=1), load=tmp_path / "stopped.ckpt", **options)
    assert_same_bits(end_of(resumed), end_of(fit(Module(STACKS[stack]), **options)))
    assert not torch.equal(resumed.model.model[0].weight, stopped.model.model[0].weight)
    assert backends_used(resumed.optimizers[0]) == {"c"}


def test_lightning_gives_sam_both_gradients():
    by_hand = Module(lambda params: SAM(AdamW(params, lr=0.01), rho=0.5))
    optimizer = by_hand.make(by_hand.parameters())
    scheduler = StepLR(optimizer, 2, 0.5)
    for batch in BATCHES:
        for action in (optimizer.first_step, optimizer.second_step):
            loss_of(by_hand.model, batch).backward()
            action(zero_grad=True)
        scheduler.step()
    assert_same_bits(end_of(fit(Module(by_hand.make), epochs=1)), [by_hand.state_dict(), optimizer.state_dict()])


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")  # the first step is skipped, for torch's too
@pytest.mark.parametrize("fused", [False, True])
def test_lightning_follows_torch_under_a_grad_scaler(fused):
    """The scale starts so high that the first steps overflow. Lightning cannot clip for a fused optimizer."""
    ends = []
    for make in (AdamW, torch.optim.AdamW):
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))
        module = Module(lambda params, make=make: make(params, lr=0.01, fused=fused))
        ends.append(end_of(fit(module, plugins=precision, gradient_clip_val=None if fused else 0.1)))
    (ours, our_optimizer), (theirs, their_optimizer) = ends
    assert 0 < our_optimizer["state"][0]["step"] == their_optimizer["state"][0]["step"] < 2 * len(BATCHES)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


class Averaging(Module):
    """Lightning does not switch an optimizer's mode, so the module does, through Lightning's own wrapper."""

    validated = None

    def on_validation_start(self):
        self.optimizers().eval()

    def validation_step(self, batch):
        self.validated = copy.deepcopy(self.model.state_dict())

    def on_train_batch_start(self, batch, index):
        self.optimizers().train()


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, lambda optimizer: Lookahead(optimizer, 0.5, 4)])
def test_lightning_validates_on_the_averaged_weights(wrap):
    def make(params):
        return wrap(AdamWScheduleFree(params, lr=0.01))

    module, model = Averaging(make), network()
    fit(module)
    optimizer = make(model.parameters())
    scheduler = StepLR(optimizer, 2, 0.5)
    for _ in range(2):
        optimizer.train()
        for batch in BATCHES:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            scheduler.step()
        optimizer.eval()
    assert_same_bits(module.validated, model.state_dict())


def test_lightning_with_step_in_backward():
    def early(params):
        step_in_backward(optimizer := AdamW(params))
        return optimizer

    trainer = fit(Module(early))
    assert all(param.grad is None for param in trainer.model.parameters())
    assert_same_bits(end_of(trainer), end_of(fit(Module(AdamW))))
    with pytest.raises(RuntimeError, match="gradient_clip_val=None"):
        fit(Module(early), gradient_clip_val=1.0)
    with pytest.raises(RuntimeError, match="a second backward pass"):
        fit(Module(early), accumulate_grad_batches=2)
