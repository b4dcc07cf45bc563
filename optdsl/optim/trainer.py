"""Puts a rule in Hugging Face's `Trainer`, or in a subclass such as TRL's. It does not import transformers."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from optdsl.interface import METHOD_PERIOD
from optdsl.optim._assembly import Assembly
from optdsl.optim._fallback import Maker
from optdsl.optim._model_parameters import model_parameters
from optdsl.optim._named_rule import named_rule
from optdsl.optim._offered import ADAMS_BETAS, ADAMS_EPS
from optdsl.optim.combined import Combined
from optdsl.optim.wrapper._delegate import parts_of
from optdsl.runtime import layers

_LEAST_FACTOR = 0.01  # on the rate that a rule finds by itself


def configure_trainer(trainer: Any, rule: str | Callable[..., Any], **arguments: Any) -> None:
    """Make a `transformers.Trainer` train with `rule`, and save the weights that are meant for evaluation.

    The optimizer is made when training starts, as by `create_optimizer`. It gets `learning_rate` and `weight_decay`
    from the trainer's `TrainingArguments`. It also gets Adam's betas and eps if they were changed there; otherwise the
    rule keeps its own.

    Args:
        trainer: A `Trainer`, or one of TRL's, that has no optimizer yet.
        rule: An optimizer class that optdsl has built, or text such as `"muon"` or `"Cautious(Lion)"`.
        arguments: Those of `create_optimizer`. They come before the `TrainingArguments`.
    """
    if not all(hasattr(trainer, name) for name in ("optimizer_cls_and_kwargs", "callback_handler", "args")):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    if trainer.optimizer is not None and trainer.model_init is None:
        raise ValueError("the trainer already has an optimizer: configure it before it trains, and pass no optimizers=")
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if plugin is not None and "optimizer" in plugin.deepspeed_config:
        raise ValueError('the trainer would take the "optimizer" of its DeepSpeed configuration: remove that entry')
    assembly = _assembly(rule, arguments, trainer.args)  # a wrong argument is reported now, before anything changes
    if plugin is not None and any(each().takes_loss for each in (assembly.main, assembly.fallbacks[0])):
        raise ValueError("the rule takes the loss, and DeepSpeed steps before the trainer has it: use DDP or FSDP2")
    if text := trainer.args.optim_args:
        warnings.warn(f"the rule does not get optim_args={text!r}: pass those to configure_trainer", stacklevel=2)
    trainer.optimizer_cls_and_kwargs = (TrainerFactory, {"rule": rule, "_trainer": trainer, **arguments})
    if not any(isinstance(callback, _TrainerHooks) for callback in trainer.callback_handler.callbacks):
        hooks = _TrainerHooks(trainer)
        trainer.add_callback(hooks)
        trainer.save_model = functools.partial(hooks.save_model, trainer.save_model)
        trainer.training_step = functools.partial(hooks.training_step, trainer.training_step)


class TrainerFactory:
    """Lets Hugging Face's `Trainer` call `create_optimizer` on the model that it trains. `configure_trainer` uses it.

        Trainer(..., optimizer_cls_and_kwargs=(TrainerFactory, {"rule": "muon", "lr": 0.02, "weight_decay": 0.1}))

    The dict holds all of `create_optimizer`'s arguments. The Trainer passes on none of its own, so the dict must
    have `lr` and `weight_decay`, if the rule has them.
    """

    # The Trainer gives a subclass of `Optimizer` its own groups. Of any other class it calls an instance on the model.
    def __call__(
        self, model: nn.Module, rule: Any, _trainer: Any = None, **arguments: Any
    ) -> layers.RuleOptimizer | Combined:
        # The arguments are read only now, since a search for hyperparameters changes them between trials.
        return _assembly(rule, arguments, _trainer and _trainer.args).optimizer(model_parameters(model))


def _assembly(rule: Any, arguments: Mapping[str, Any], training: Any) -> Assembly:
    own = {name: arguments[name] for name in ("fallback", "overrides", "assignment_from") if name in arguments}
    main = named_rule(rule, {name: value for name, value in arguments.items() if name not in own})
    takes = inspect.signature(main.rule).parameters
    theirs = {"lr": "learning_rate", "weight_decay": "weight_decay"}
    if training is None:
        if missing := [name for name in theirs if name in takes and name not in main.arguments]:
            entries = ", ".join(f'"{name}": args.{theirs[name]}' for name in missing)
            raise ValueError(
                f"TrainerFactory needs {' and '.join(missing)} in its dict, because the Trainer does not pass on its "
                f"TrainingArguments. To use those, add {entries}, or call configure_trainer"
            )
        return Assembly.of(main, **own)
    offered = {name: getattr(training, key) for name, key in theirs.items()}
    if (betas := (training.adam_beta1, training.adam_beta2)) != ADAMS_BETAS:
        offered["betas"] = betas
    if training.adam_epsilon != ADAMS_EPS:
        offered["eps"] = training.adam_epsilon
    if "lr" not in main.arguments and _finds_its_rate(main) and training.learning_rate < _LEAST_FACTOR:
        if training.learning_rate == inspect.signature(type(training)).parameters["learning_rate"].default:
            del offered["lr"]
        else:
            warnings.warn(
                f"{main.rule.__name__} finds its own rate, and learning_rate={training.learning_rate:g} is a factor on "
                "that, so it will hardly train: set learning_rate=1.0",
                stacklevel=3,
            )
    return Assembly.of(main, offered=offered, **own)


def _finds_its_rate(main: Maker) -> bool:
    default = getattr(inspect.signature(main.rule).parameters.get("lr"), "default", None)
    return default == 1 and main.traits().has_shared_state


@dataclass(eq=False)
class _TrainerHooks:
    """A callback of the Trainer that does what some rules need of a training loop."""

    trainer: Any
    losses: list[Tensor] = field(default_factory=list)  # of the batches that the next step's gradient is the sum of

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda *arguments, **keywords: None

    def save_model(self, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._use_evaluation_weights()
        return original(*arguments, **keywords)

    def training_step(self, original: Callable[..., Tensor], /, *arguments: Any, **keywords: Any) -> Tensor:
        self.losses.append(loss := original(*arguments, **keywords))
        return loss

    def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.losses.clear()
        optimizer = self.trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's and DeepSpeed's wrappers
            optimizer = optimizer.optimizer
        # A hook runs after unscaling, and not at all in a step that is skipped for an overflow.
        if self._before_step not in layers.hooks_of(optimizer.register_step_pre_hook).values():
            optimizer.register_step_pre_hook(self._before_step)

    def on_optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        self.losses.clear()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        # The best weights are loaded before `on_train_end`, and a switch after that would spoil them.
        if args.load_best_model_at_end:
            self._use_evaluation_weights()

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        self._use_evaluation_weights()

    def _use_evaluation_weights(self) -> None:
        """The Trainer switches back by itself, before each batch."""
        if hasattr(self.trainer.optimizer, "eval"):
            self.trainer.optimizer.eval()

    def _before_step(self, optimizer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        members = [part for part in parts_of(optimizer) if isinstance(part, layers.RuleOptimizer)]
        for member in members if self.trainer.state.global_step % METHOD_PERIOD == 0 else ():
            for name, is_awaited in layers.further_methods(member).items():
                if is_awaited:
                    getattr(member, name)()
        return (arguments, keywords | {"loss": sum(self.losses)}) if getattr(optimizer, "takes_loss", False) else None
