"""What Lightning and Accelerate do with the attributes of `Combined`, alone and inside a wrapper."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import CSVLogger

from optdsl.optim import SGD, AdamW, Combined, Lookahead

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Lookahead], ids=["Combined", "Lookahead"]),
]


def combined(layer):
    return Combined(SGD([layer.weight], momentum=0.7), AdamW([layer.bias], betas=(0.8, 0.99)))


def test_lightning_logs_each_groups_momentum(wrap, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return wrap(combined(self.layer))

    monitor = LearningRateMonitor("step", log_momentum=True)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=2, log_every_n_steps=1, callbacks=[monitor], logger=CSVLogger(tmp_path), **quiet
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 4)))
    assert list(monitor.last_momentum_values.values()) == [0.7, 0.8]
    assert "momentum" not in trainer.optimizers[0].param_groups[1]


@pytest.mark.parametrize("proxy_of", [LightningOptimizer, lambda optimizer: Accelerator(cpu=True).prepare(optimizer)])
def test_an_assignment_through_a_proxy_reaches_the_members(wrap, proxy_of):
    layer = torch.nn.Linear(4, 4)
    optimizer = wrap(inner := combined(layer))
    proxy = proxy_of(optimizer)
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    proxy.state = {layer.bias: proxy.state[layer.bias]}
    proxy.param_groups = proxy.param_groups[1:]
    assert proxy.state is optimizer.state and proxy.param_groups is optimizer.param_groups
    assert [(len(member.state), len(member.param_groups)) for member in inner.optimizers] == [(0, 0), (1, 1)]
