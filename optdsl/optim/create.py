"""From a model and the name of a rule to an optimizer."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import optdsl_generated
from torch import nn

from optdsl.optim._assignment import MOVE, Group, Overrides, assign, patterns_of
from optdsl.optim._fallback import Maker, default_rate, fallback_makers, require_modes
from optdsl.optim._model_parameters import model_parameters
from optdsl.optim._regrouping import Regrouping
from optdsl.optim._saved_assignment import SavedAssignment, groups_in_folder
from optdsl.optim.combined import Combined
from optdsl.runtime import layers


def create_optimizer(
    model: nn.Module,
    rule: str | Callable[..., Any],
    *,
    fallback: Mapping[str, Any] | None = None,
    overrides: Overrides | None = None,
    assignment_from: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **arguments: Any,
) -> layers.RuleOptimizer | Combined:
    """An optimizer for the trainable parameters of `model`, sorted into groups by the modules that hold them.

    Vectors get no weight decay, nor does what `model.no_weight_decay()` names. If the rule refuses vectors, they go to
    AdamW with the embeddings and the output layer, and the result is a `Combined`. A stack of experts gets
    `chunks="each"`. The result's `explain()` has the whole assignment.

    Args:
        model: Any module. Shard it first, if it is to be sharded.
        rule: An optimizer class that optdsl has built, or a name from the catalogue in any letter case.
        fallback: Arguments of that AdamW. Its `lr` is the lesser of the rule's and 1e-3 unless given. It inherits
            `weight_decay`, the options, and a modifier that has `eval()`. The key `"rule"` names another class for it.
        overrides: Group keys, by glob pattern of parameter names. A later pattern wins. The key `"fallback"` sends
            parameters to AdamW if it is True, and to the rule if it is False.
        assignment_from: An optimizer's state dict, or a folder of `torch.distributed.checkpoint`, whose groups to make.
            It loads no state. `load_state_dict` takes over a checkpoint's groups without it, where it can.
        arguments: The rule's hyperparameters and options. `max_grad_norm` clips by the norm of all gradients.

    Example:
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 12), nn.Linear(12, 10))
        >>> optimizer = create_optimizer(model, "muon", lr=0.02, fallback={"lr": 3e-4})
        >>> [group["param_names"] for group in optimizer.param_groups]
        [['1.weight'], ['0.weight', '2.weight'], ['1.bias', '2.bias']]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, whose layers decide the groups, not {type(model).__name__}")
    for name, value in (("fallback", fallback), ("overrides", overrides)):
        if not isinstance(value, Mapping | None):
            raise TypeError(f"{name} must be a dict or None, but {name}={value!r}")
    given, overrides = dict(fallback or {}), overrides or {}
    main = Maker(_rule_class(rule), arguments)
    fallbacks = fallback_makers(main, _rule_class(given.pop("rule", "AdamW")), given)
    traits, other = main.traits(), fallbacks[0].traits()
    parameters = model_parameters(model)
    groups, fallback_groups = assign(parameters, traits, other, overrides)
    if not groups and not fallback_groups:
        raise ValueError(f"the {type(model).__name__} has no parameter that requires a gradient")
    if fallback and not fallback_groups and not traits.refuses_vectors:
        raise ValueError(
            f"fallback would have no effect, since {traits.name} takes all parameters. Leave it out, or send it some "
            'with overrides={pattern: {"fallback": True}}'
        )
    if not groups and fallback is None and not any(keys.get(MOVE) for keys in overrides.values()):
        raise ValueError(
            f"{traits.name} would get none of the parameters: none that is trained is a hidden matrix. Ask for "
            f'the rule "{other.name}", accept that one with fallback={{}}, or move some with '
            'overrides={pattern: {"fallback": False}}'
        )
    if fallback_groups:
        require_modes(main, fallbacks[0])
    fallbacks = [Maker(each.rule, default_rate(main, groups, each) | each.arguments) for each in fallbacks]
    optimizer = _joined(main, groups, fallbacks[0], fallback_groups)

    trained = (each for each in parameters if each.param.requires_grad)
    overridden = {
        each.names[0]: {key: dict(overrides[key]) for key in patterns_of(each, overrides)} for each in trained
    }
    saved = SavedAssignment([traits, *(each.traits() for each in fallbacks)], overridden)
    if assignment_from is not None:
        is_folder = isinstance(assignment_from, str | os.PathLike)
        source: Any = assignment_from
        plan = saved.require(optimizer, groups_in_folder(source, list(overridden)) if is_folder else source)
        groups, fallback_groups = ([group for rule, group in plan if bool(rule) == side] for side in (False, True))
        optimizer = _joined(main, groups, fallbacks[max(rule for rule, _ in plan) - 1], fallback_groups)
    layers.allow_regrouping(optimizer, Regrouping(saved, fallbacks))
    return optimizer


def _joined(
    main: Maker, groups: list[Group], fallback: Maker, fallback_groups: list[Group]
) -> layers.RuleOptimizer | Combined:
    """Join the rule and its fallback in one optimizer, which clips by the norm of all their gradients."""
    limit = main.options().get("max_grad_norm")
    if not fallback_groups:
        return main(groups)
    clipped = {} if limit is None else {"max_grad_norm": limit}
    if not groups:
        return Maker(fallback.rule, clipped | fallback.arguments)(fallback_groups)
    unclipped = Maker(main.rule, main.arguments | dict.fromkeys(clipped))
    return Combined(unclipped(groups), fallback(fallback_groups), max_grad_norm=limit)


class TrainerFactory:
    """Lets Hugging Face's `Trainer` call `create_optimizer` on the model that it trains, also one from `model_init`.

        Trainer(..., optimizer_cls_and_kwargs=(TrainerFactory, {"rule": "muon", "lr": 0.02, "weight_decay": 0.1}))

    The dict holds all of `create_optimizer`'s arguments. The Trainer passes on none of its own, so the dict must
    have `lr` and `weight_decay`, if the rule has them.
    """

    # The Trainer gives a subclass of `Optimizer` its own groups. Of any other class it calls an instance on the model.
    def __call__(self, model: nn.Module, rule: Any, **arguments: Any) -> layers.RuleOptimizer | Combined:
        takes = inspect.signature(_rule_class(rule)).parameters
        theirs = {"lr": "learning_rate", "weight_decay": "weight_decay"}
        if missing := [name for name in theirs if name in takes and name not in arguments]:
            entries = ", ".join(f'"{name}": args.{theirs[name]}' for name in missing)
            raise ValueError(
                f"TrainerFactory needs {' and '.join(missing)} in its dict, because the Trainer does not pass on its "
                f"TrainingArguments. To use those, add {entries}"
            )
        return create_optimizer(model, rule, **arguments)


def _rule_class(rule: object) -> Callable[..., layers.RuleOptimizer]:
    if isinstance(rule, str):
        names = {name.lower(): name for name in optdsl_generated.__all__}
        if "(" in rule:
            raise ValueError(f"there is no rule {rule!r}: with modifiers, pass the class, without quotes")
        if rule.lower() not in names:
            meant = layers.nearest(rule.lower(), names)
            hint = f"did you mean '{names[meant]}'?" if meant else f"the catalogue has {', '.join(names.values())}"
            raise ValueError(f"there is no rule {rule!r}: {hint}")
        rule = getattr(optdsl_generated, names[rule.lower()])
    if not (isinstance(rule, type) and issubclass(rule, layers.RuleOptimizer)):
        given = f"{rule.__module__}.{rule.__name__}" if isinstance(rule, type) else f"a {type(rule).__name__}"
        raise TypeError(f"rule must be a name, such as 'muon', or an optimizer class that optdsl built, not {given}")
    return rule
