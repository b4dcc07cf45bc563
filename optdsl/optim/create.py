"""From a model and the name of a rule to an optimizer."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import optdsl_generated
from torch import nn

from optdsl.optim._assignment import Overrides, assign
from optdsl.optim._model_parameters import model_parameters
from optdsl.optim.combined import Combined
from optdsl.runtime import layers

# Chunks describe the rule's matrices, and one norm clips for both optimizers.
_NOT_INHERITED = ("chunks", "chunk_dim", "max_grad_norm")


def create_optimizer(
    model: nn.Module,
    rule: str | Callable[..., Any],
    *,
    fallback: Mapping[str, Any] | None = None,
    overrides: Overrides | None = None,
    **arguments: Any,
) -> layers.RuleOptimizer | Combined:
    """An optimizer for the trainable parameters of `model`, sorted into groups by the modules that hold them.

    Vectors get no weight decay, nor does what `model.no_weight_decay()` names. If the rule refuses vectors, they go to
    AdamW with the embeddings and the output layer, and the result is a `Combined`. A stack of experts gets
    `chunks="each"`. The result's `explain()` has the whole assignment.

    Args:
        model: Any module. Shard it first, if it is to be sharded.
        rule: An optimizer class that optdsl has built, or a name from the catalogue in any letter case.
        fallback: Arguments of that AdamW. It inherits `weight_decay` and the options, but not `lr`. The key `"rule"`
            names another class for it, such as `Averaged(AdamW)`.
        overrides: Group keys, by glob pattern of parameter names. A later pattern wins. The key `"fallback"` sends
            parameters to AdamW if it is True, and to the rule if it is False.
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
    rule_class = _rule_class(rule)
    # Optimizers without parameters check the arguments, also those of a fallback that this model does not need.
    empty = rule_class([{"params": []}], **arguments)
    traits = layers.traits(empty)
    options = {name: value for name, value in arguments.items() if name in traits.options}
    inherited = {name: value for name, value in options.items() if name not in _NOT_INHERITED}
    given = dict(fallback or {})
    fallback_class = _rule_class(given.pop("rule", "AdamW"))
    if "weight_decay" in traits.hyperparameters and "weight_decay" in inspect.signature(fallback_class).parameters:
        inherited["weight_decay"] = empty.defaults["weight_decay"]
    fallback_arguments = inherited | given
    fallback_traits = layers.traits(fallback_class([{"params": []}], **fallback_arguments))

    groups, fallback_groups = assign(model_parameters(model), traits, fallback_traits, overrides or {})
    if not groups and not fallback_groups:
        raise ValueError(f"the {type(model).__name__} has no parameter that requires a gradient")
    if not fallback_groups:
        if fallback and not traits.refuses_vectors:
            warnings.warn(f"fallback has no effect: {traits.name} takes all parameters", stacklevel=2)
        return layers.settle_chunks(rule_class(groups, **arguments))
    limit = options.get("max_grad_norm")
    if not groups:
        warnings.warn(
            f"{traits.name} gets none of the parameters, so {fallback_traits.name} trains them all, with the arguments "
            'in fallback. Move some with overrides={pattern: {"fallback": False}}',
            stacklevel=2,
        )
        fallback_arguments.setdefault("max_grad_norm", limit)
        return fallback_class(fallback_groups, **fallback_arguments)
    if hasattr(rule_class, "eval") and not hasattr(fallback_class, "eval"):
        warnings.warn(
            f"{traits.name}.eval() will not reach the parameters that go to {fallback_traits.name}. "
            'Give them a rule that has it too, as in fallback={"rule": Averaged(AdamW)}',
            stacklevel=2,
        )
    unclipped = arguments if limit is None else arguments | {"max_grad_norm": None}
    main = layers.settle_chunks(rule_class(groups, **unclipped))
    return Combined(main, fallback_class(fallback_groups, **fallback_arguments), max_grad_norm=limit)


class TrainerFactory:
    """Lets Hugging Face's `Trainer` call `create_optimizer` on the model that it trains, also one from `model_init`.

        Trainer(..., optimizer_cls_and_kwargs=(TrainerFactory, {"rule": "muon", "lr": 0.02, "weight_decay": 0.1}))

    The dict holds all of `create_optimizer`'s arguments. The Trainer passes on none of its own, so the `learning_rate`
    and `weight_decay` of `TrainingArguments` have no effect.
    """

    # The Trainer gives a subclass of `Optimizer` its own groups. Of any other class it calls an instance on the model.
    def __call__(self, model: nn.Module, **arguments: Any) -> layers.RuleOptimizer | Combined:
        return create_optimizer(model, **arguments)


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
