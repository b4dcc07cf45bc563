"""What a built package tells the runtime about a rule and the Plans of its methods."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from optdsl.followed import Followed
from optdsl.interface import (
    GROUP_STARTED,
    SEED,
    Carry,
    Code,
    Fact,
    Question,
    Role,
    StateKind,
    ValueKind,
    Width,
    state_column,
)

Variant = Any  # a named tuple of bools, defined by each method
When = Callable[[Variant], bool]
Values = dict[str, Any]
Groups = Sequence[dict[str, Any]]  # an optimizer's `param_groups`
States = MutableMapping[Any, dict[str, Any]]  # an optimizer's `state`, by parameter
Domain = Literal["lead", "rows", "cols", "elements"]
DOMAINS: tuple[Domain, ...] = ("lead", "rows", "cols", "elements")
_STATE_PREFIX = "state "


def always(variant: Variant) -> bool:
    return True


def never(variant: Variant) -> bool:
    return False


def state_key(name: str) -> str:
    """The key of matrix state among the inputs and the results of torch code. No value of a spec has such a key."""
    return _STATE_PREFIX + name


def state_name(key: str) -> str | None:
    return key.removeprefix(_STATE_PREFIX) if key.startswith(_STATE_PREFIX) else None


def of_group(values: Values, number: int) -> Values:
    """One group's share of `values`, in which a list has an entry for each group."""
    return {key: value[number] if type(value) is list else value for key, value in values.items()}


def active(names: Mapping[str, When], variant: Variant) -> list[str]:
    return [name for name, when in names.items() if when(variant)]


@dataclass(frozen=True)
class State:
    """One state of a rule: its shape, the 8-bit code that suits its range, and what the rule does with it."""

    kind: StateKind
    code: Code
    is_moment: bool = False  # of matrix state: an oblong average, which obeys `state_dtype`
    role: Role | None = None  # of element state
    per_group: bool = False  # of the kind "shared": each group has a value of its own
    is_given: bool = False  # the program sets it, through `give`


@dataclass(frozen=True)
class IsNew:
    """The source of a value: whether this step creates `state`."""

    state: str


@dataclass(frozen=True)
class Identity:
    """The source of a value: the number that tells a parameter's random draws from those of others."""


@dataclass(frozen=True)
class Loss:
    """The source of a value: the loss that the step was given."""


@dataclass(frozen=True)
class SharedState:
    """The source of a value: Shared or PerGroup state, which is kept in the groups."""

    state: str


@dataclass(frozen=True)
class Check:
    """A condition on hyperparameters or shapes, with the words for its error."""

    text: str
    hyperparameters: tuple[str, ...]
    uses_shape: bool = False
    is_assertion: bool = False


@dataclass(frozen=True)
class Scratch:
    """A tensor that one stage leaves for a later one, and that lives for one step."""

    domain: Domain | Literal["tiles"]  # "tiles": a vector of partial column reductions for each tile
    when: When
    width: Width | None = None  # None: it has the type of the arithmetic
    reuses: str | None = None  # the key of an entry that nothing reads by the time that this one is written


@dataclass(frozen=True)
class Reduction:
    """A sum or a maximum that a sweep takes, over one axis or the whole parameter."""

    key: str
    operation: Literal["sum", "amax"]
    axis: int | None
    when: When


@dataclass(frozen=True)
class Sweep:
    """One pass over a domain of each parameter, with the tensors that it loads and stores."""

    domain: Domain
    when: When
    loads: Mapping[str, When]
    stores: Mapping[str, When]
    reductions: tuple[Reduction, ...] = ()


@dataclass(frozen=True)
class Total:
    """A sum over the whole model, or over each group if its key is among the method's `per_group`."""

    key: str
    term: str  # the key of each parameter's share
    when: When


@dataclass(frozen=True)
class TorchCode:
    """Matrix products, decompositions and the loops around them, which torch runs between two stages."""

    function: Callable[[Variant, Any], None]
    when: When
    reads: Mapping[str, When]
    writes: Mapping[str, When]
    loads: Mapping[str, When] = field(default_factory=dict)  # matrix state
    stores: Mapping[str, When] = field(default_factory=dict)  # the same
    decomposes: When = never
    may_fail: When = never  # it takes `eigh` or `svd`, whose results the host must check
    only_multiplies: When = never  # so that it can be bound to scratch: see `backend/recording.py`

    def inputs(self, variant: Variant) -> list[str]:
        return [*active(self.reads, variant), *map(state_key, active(self.loads, variant))]


@dataclass(frozen=True)
class Stage:
    """One stage: a scalar program, sweeps, totals and torch code, in that order."""

    scalars: When = never
    scalar_stores: Mapping[str, When] = field(default_factory=dict)
    sweeps: tuple[Sweep, ...] = ()
    stores_first: When = never
    totals: tuple[Total, ...] = ()
    torch_code: TorchCode | None = None


@dataclass(frozen=True, eq=False)
class Method:
    """The step of a rule, or a further method such as `eval`: its generated functions and its stages."""

    name: str
    stem: str  # of its files
    takes_gradient: bool
    variant_of: Callable[[Values], Variant]
    run_checks: Callable[[Values], list[bool]]
    update: Callable[[Variant, Any], Iterator[None]]
    update_shared: Callable[[Variant, Any], None] | None
    shared_from: tuple[str, ...]  # hyperparameters that feed Shared state
    checks: tuple[Check, ...]
    mentions: Mapping[str, When]  # state
    reads_step: When
    needs_axes: When
    numbers: Mapping[str, Question | SharedState | IsNew | Loss | None]  # None: a total
    slots: Mapping[str, Fact | IsNew | Identity | None]  # None: left by one phase for another
    scratch: Mapping[str, Scratch]
    stages: tuple[Stage, ...]
    carries: Mapping[str, Carry]  # by element state
    weight_extremes: Mapping[str, When] = field(default_factory=dict)  # running extremes of a measure of the weights
    per_group: tuple[str, ...] = ()  # the keys of those totals and states in `numbers` that differ between groups
    reads_shape: When = never
    reduces_each_parameter: When = never  # other than as its share of a total
    sweeps_flat: When = never  # only its torch code needs axes
    reads_limits: Mapping[str, When] = field(default_factory=dict)  # by the key of a fact from `finfo`
    variant_for_count: Callable[[Variant, Values], Variant] | None = None  # see `step/counts.py`
    sizes: Callable[[Values], Mapping[str, tuple[float, float]]] | None = None  # rows and cols of each matrix state
    sized_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the hyperparameters behind those

    @cached_property
    def counts(self) -> bool:
        """Whether running it adds one to each parameter's `step`."""
        return self.name == "step"

    @cached_property
    def facts(self) -> dict[str, Fact]:
        return {key: source for key, source in self.slots.items() if isinstance(source, Fact)}

    @cached_property
    def new_slots(self) -> dict[str, str]:
        """The state that each `is_new` asks about, by key."""
        return {key: source.state for key, source in self.slots.items() if isinstance(source, IsNew)}

    @cached_property
    def identity_slot(self) -> str | None:
        """The key of the parameter's identity, if the method draws random numbers."""
        return next((key for key, source in self.slots.items() if isinstance(source, Identity)), None)

    @cached_property
    def torch_codes(self) -> tuple[TorchCode, ...]:
        return tuple(stage.torch_code for stage in self.stages if stage.torch_code)

    def borrows_count(self, itemsize: int) -> bool:
        """Whether an idle parameter takes another's count. Its own stands still, and would repeat its random bits."""
        return itemsize == 2 and self.reads_step is never

    def delicate_states(self, variant: Variant) -> frozenset[str]:
        """The states that 16 bits do not suit: a running extreme, what it follows, and any whose `finfo` is read."""
        mentioned, carries = active(self.mentions, variant), self.carries.items()
        extremes = [(name, *carry.follows) for name, carry in carries if carry.is_extreme and name in mentioned]
        return frozenset(self.facts[key].state for key in active(self.reads_limits, variant)).union(*extremes)

    @cached_property
    def decomposes_at_times(self) -> bool:
        """Whether it keeps what a decomposition gives for the steps that take none."""
        return any(code.decomposes not in (never, always) for code in self.torch_codes)

    def decomposes(self, variant: Variant) -> bool:
        return any(code.decomposes(variant) for code in self.torch_codes)

    @cached_property
    def questions(self) -> dict[str, list[tuple[str, Question]]]:
        """Keys and questions, by hyperparameter."""
        questions: dict[str, list[tuple[str, Question]]] = {}
        for key, source in self.numbers.items():
            if isinstance(source, Question):
                questions.setdefault(source.hyperparameter, []).append((key, source))
        return questions

    @cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        return tuple(sweep for stage in self.stages for sweep in stage.sweeps)

    def first_storing(self, variant: Variant) -> int:
        """The first stage whose sweeps store. Nothing that follows may fail, or call the step off."""
        return [stage.stores_first(variant) for stage in self.stages].index(True)

    @cached_property
    def totals(self) -> tuple[Total, ...]:
        return tuple(total for stage in self.stages for total in stage.totals)

    @cached_property
    def has_torch_code(self) -> bool:
        return bool(self.torch_codes)

    @cached_property
    def loss_key(self) -> str | None:
        return next((key for key, source in self.numbers.items() if isinstance(source, Loss)), None)

    def shared_values(self, shared: Mapping[str, Any], is_new: bool) -> Values:
        """The inputs that come from one group's Shared and PerGroup state, by key."""
        sources = ((key, source) for key, source in self.numbers.items() if isinstance(source, SharedState | IsNew))
        return {key: is_new if isinstance(source, IsNew) else shared.get(source.state, 0.0) for key, source in sources}

    def stored(self, *variants: Variant) -> list[str]:
        """The parameter and the state that these variants write."""
        stores = [self.stages[-1].scalar_stores, *(sweep.stores for sweep in self.sweeps)]
        stores += [code.stores for code in self.torch_codes]
        return [name for names in stores for variant in variants for name in active(names, variant)]


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule: its hyperparameters, its state and its methods, of which the first is the step."""

    name: str
    package: str | None
    parameter: str
    gradient: str
    matrix_view: bool
    hyperparameters: Mapping[str, tuple[ValueKind, ...]]
    states: Mapping[str, State]
    methods: tuple[Method, ...]
    # It takes sparse gradients, and updates only their rows unless one of these hyperparameters is set. None: dense.
    sparse_unless: tuple[str, ...] | None = None
    followed: Followed = field(default_factory=Followed)

    @property
    def step(self) -> Method:
        return self.methods[0]

    @cached_property
    def by_name(self) -> dict[str, Method]:
        return {method.name: method for method in self.methods}

    @cached_property
    def shared_states(self) -> tuple[str, ...]:
        return tuple(name for name, state in self.states.items() if state.kind == "shared")

    @cached_property
    def states_by_flag(self) -> dict[str, list[str]]:
        """The `shared_states`, under the key of a group that says whether they have started."""
        flags = {
            name: GROUP_STARTED if self.states[name].per_group else "shared_started" for name in self.shared_states
        }
        return {flag: [name for name in flags if flags[name] == flag] for flag in flags.values()}

    @cached_property
    def given_states(self) -> tuple[str, ...]:
        return tuple(name for name, state in self.states.items() if state.is_given)

    @cached_property
    def group_keys(self) -> frozenset[str]:
        """The rule's own keys in a parameter group. They win over an option of the same name."""
        return frozenset((*self.hyperparameters, *self.shared_states))

    @cached_property
    def own_states(self) -> tuple[str, ...]:
        """The state that each parameter has for itself, in the order of the table of pointers."""
        return tuple(name for name in self.states if name not in self.shared_states)

    @cached_property
    def matrix_states(self) -> tuple[str, ...]:
        return tuple(name for name, state in self.states.items() if state.kind == "matrix")

    @cached_property
    def column_count(self) -> int:
        return state_column(len(self.own_states))

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether each element is updated by itself, so that cutting a parameter changes nothing."""
        facts = (fact.name for method in self.methods for fact in method.facts.values())
        has_own_state = any(state.kind in ("rows", "cols", "scalar", "matrix") for state in self.states.values())
        has_stages = any(len(method.stages) > 1 for method in self.methods)
        return not (has_own_state or has_stages or set(facts) - {"eps", "tiny", "max", "min"})

    def lacks_seed(self, hyperparameters: Mapping[str, Any]) -> bool:
        """Whether it draws random numbers, and has been left to choose their seed."""
        return self.hyperparameters.get(SEED) == ("number",) and hyperparameters[SEED] is None

    @cached_property
    def sees_axes(self) -> bool:
        """Whether it can tell a matrix from its transpose."""
        facts = {fact.name for method in self.methods for fact in method.facts.values()}
        return self.matrix_view or self.sweeps_last_axes or bool(facts & {"shape", "rows", "cols"})

    @cached_property
    def has_modes(self) -> bool:
        return "train" in self.by_name and "eval" in self.by_name

    @cached_property
    def sweeps_last_axes(self) -> bool:
        """Whether a row is the last axis. Otherwise it is one index of the first, as for `Matrix`."""
        return not self.matrix_view and any(method.needs_axes is not never for method in self.methods)
