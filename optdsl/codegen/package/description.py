"""Prints what the runtime must know of a Plan, as calls of the constructors in `optdsl.runtime.exports`."""

from dataclasses import astuple
from typing import Any

from sympy import Symbol

from optdsl.codegen.conditions import Conditions, Logic
from optdsl.codegen.eager.printer import shared_results
from optdsl.codegen.names import Names
from optdsl.codegen.package.layout import Call, Code
from optdsl.compiler import operations as op
from optdsl.compiler.flattening import reads_shape, reduces_each_parameter
from optdsl.compiler.guards import NEVER, Guard, any_of
from optdsl.compiler.levels import PER_GROUP_STATE
from optdsl.compiler.plan import Access, Block, Memory, Plan, Role, Stage, Sweep
from optdsl.compiler.proofs.carries import Carried, state_carries, weight_extremes
from optdsl.compiler.rule import Check, Statement
from optdsl.followed import Followed, Setting


def describe_method(plan: Plan, names: Names, stem: str) -> Call:
    return _Describer(plan, names, stem).method()


def describe_followed(followed: Followed) -> Call:
    settings = {name: Call("runtime.Setting", **_given(entry, Setting())) for name, entry in followed.settings.items()}
    return Call("runtime.Followed", **_given(followed, Followed()) | ({"settings": settings} if settings else {}))


def _given(data: Any, empty: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(data).items() if value != getattr(empty, name)}


class _Describer:
    """Describes one method's Plan."""

    def __init__(self, plan: Plan, names: Names, stem: str) -> None:
        self._plan = plan
        self._method = plan.method
        self._names = names
        self._stem = stem
        self._conditions = Conditions(plan, names, Logic("v.{lower}"))

    def _when(self, guard: Guard) -> Code:
        named = {NEVER: "runtime.never", self._plan.variants.guards.always: "runtime.always"}
        return Code(named.get(guard) or f"lambda v: {self._conditions.text(guard)}")

    def _guards(self, guards: Any) -> dict[str, Code]:
        return {name: self._when(guard) for name, guard in guards if guard}

    def _domain(self, symbol: Symbol) -> str | None:
        domain = self._method[symbol].level.domain
        return domain.name.lower() if domain else None

    def method(self) -> Call:
        plan, names, eager = self._plan, self._names, f"{self._stem}_eager"
        states = [(name, when) for name, when in plan.variants.mentioned.items() if name != plan.rule.parameter]
        counts = [guard for symbol, guard in plan.variants.live.items() if self._method[symbol].op is op.STEP]
        scratch = {names[symbol]: self._scratch(symbol, when) for symbol, when in plan.scratch.items()}
        written = next(method for method in plan.rule.methods if method.name == self._method.name)  # as the spec has it
        for reduction in plan.column_reductions:
            scratch[f"{names[reduction.symbol]} by tile"] = Call("runtime.Scratch", "tiles", self._when(reduction.when))
        extremes = self._guards((name, plan.variants.stored[name]) for name in weight_extremes(written))
        count_is_known = any(self._method[flag].op is op.COUNT_IS_KNOWN for flag in plan.variants.flags)
        optional = {
            "weight_extremes": extremes,
            "reads_shape": (guard := reads_shape(plan.variants)) and self._when(guard),
            "reduces_each_parameter": (guard := reduces_each_parameter(plan.variants)) and self._when(guard),
            "sweeps_flat": (guard := plan.needs_axes & ~plan.follows_rows) and self._when(guard),
            "reads_limits": self._limits(),
            "per_group": tuple(names[s] for s in plan.numbers if self._method[s].level == PER_GROUP_STATE),
            "variant_for_count": count_is_known and Code(f"{eager}.variant_for_count"),
            "sizes": self._method.sizes and Code(f"{eager}.sizes"),
            "sized_by": {name: self._sized_by(name) for name in self._method.sizes},
        }
        return Call(
            "runtime.Method",
            name=self._method.name,
            stem=self._stem,
            takes_gradient=self._method.takes_gradient,
            variant_of=Code(f"{eager}.variant_of"),
            run_checks=Code(f"{eager}.checks"),
            update=Code(f"{eager}.update"),
            update_shared=Code(f"{eager}.update_shared") if shared_results(plan) else None,
            shared_from=self._feeding_shared_state(),
            checks=tuple(map(self._check, self._method.checks)),
            mentions=self._guards(states),
            reads_step=self._when(counts[0] if counts else NEVER),
            needs_axes=self._when(plan.needs_axes),
            numbers={names[symbol]: self._source(self._method[symbol]) for symbol in plan.numbers},
            slots={names[symbol]: self._source(self._method[symbol]) for symbol in plan.slots},
            scratch=scratch,
            stages=tuple(self._stage(index, stage) for index, stage in enumerate(plan.stages)),
            carries={name: self._carry(carried) for name, carried in state_carries(written).items()},
            **{name: value for name, value in optional.items() if value},
        )

    def _scratch(self, symbol: Symbol, when: Guard) -> Call:
        reused = self._plan.reused.get(symbol)
        optional = {"width": self._plan.scratch_width(symbol), "reuses": reused is not None and self._names[reused]}
        given = {name: value for name, value in optional.items() if value}
        return Call("runtime.Scratch", self._domain(symbol), self._when(when), **given)

    def _sized_by(self, name: str) -> tuple[str, ...]:
        """The hyperparameters that decide how large a matrix state is, or whether there is one."""
        variants, exists = self._plan.variants, self._plan.variants.mentioned[name]
        for index, flag in enumerate(variants.flags):  # state is made for all counts
            exists = (
                variants.guards.given(exists, index, False) if self._method[flag].op is op.COUNT_IS_KNOWN else exists
            )
        deciding = (flag for index, flag in enumerate(variants.flags) if variants.guards.depends_on(exists, index))
        sources = self._method.ancestors(*self._method.sizes[name], *deciding)
        return tuple(dict.fromkeys(s.detail.hyperparameter for s in sources if s.op is op.QUESTION))

    def _carry(self, carried: Carried) -> Call:
        keys = {symbol: self._names[symbol] for symbol in self._plan.numbers}
        decays = tuple(keys.get(decay) if isinstance(decay, Symbol) else decay for decay in carried.decays)
        extreme = {"is_extreme": True, "follows": carried.follows} if carried.is_extreme else {}
        return Call("runtime.Carry", decays, **extreme)

    def _limits(self) -> dict[str, Code]:
        facts = (s for s in map(self._method.__getitem__, self._plan.slots) if s.op is op.FACT)
        limits = (fact.symbol for fact in facts if fact.detail.name in ("eps", "tiny"))
        return {self._names[symbol]: self._when(self._plan.variants.live.get(symbol, NEVER)) for symbol in limits}

    def _feeding_shared_state(self) -> tuple[str, ...]:
        """The hyperparameters that reach Shared state other than through a total."""
        own = {state.name for state in self._plan.rule.states if state.per_group}
        needed = {self._method.results[name] for name in shared_results(self._plan).keys() - own}
        for statement in reversed(self._method.statements):
            if statement.symbol in needed and statement.op is not op.TOTAL:
                needed.update(statement.args)
        questions = [s.detail for s in self._method.statements if s.symbol in needed and s.op is op.QUESTION]
        return tuple(dict.fromkeys(question.hyperparameter for question in questions))

    def _source(self, statement: Statement) -> Call | None:
        if statement.op is op.QUESTION:
            fields = astuple(statement.detail)
            count = 4 if fields[3] else 3 if fields[2] != "number" else 2 if fields[1] else 1  # less the defaults
            return Call("runtime.Question", *fields[:count])
        if statement.op is op.FACT:
            fact = statement.detail
            return Call("runtime.Fact", *astuple(fact)[: 3 if fact.state else 2 if fact.name == "shape" else 1])
        if statement.op is op.IS_NEW:
            return Call("runtime.IsNew", statement.detail.name)
        if statement.op is op.LOSS:
            return Call("runtime.Loss")
        if statement.op is op.IDENTITY:
            return Call("runtime.Identity")
        is_shared = statement.op is op.STATE and statement.detail.kind == "shared"
        return Call("runtime.SharedState", statement.detail.name) if is_shared else None

    def _check(self, check: Check) -> Call:
        sources = self._method.ancestors(check.condition)
        involved = tuple(dict.fromkeys(s.detail.hyperparameter for s in sources if s.op is op.QUESTION))
        marks = {"uses_shape": any(s.op is op.FACT for s in sources), "is_assertion": check.is_assertion}
        return Call("runtime.Check", check.text, involved, **{name: True for name, holds in marks.items() if holds})

    def _stage(self, index: int, stage: Stage) -> Call:
        live, names = self._plan.variants.live, self._names
        fields: dict[str, Any] = {}
        if stage.scalars.when:
            fields["scalars"] = self._when(stage.scalars.when)
        if scalar_stores := self._tensors(stage.scalars.writes):
            fields["scalar_stores"] = scalar_stores
        if stage.sweeps:
            fields["sweeps"] = tuple(map(self._sweep, stage.sweeps))
        if stage.stores_first:
            fields["stores_first"] = self._when(stage.stores_first)
        if stage.totals:
            terms = ((names[total], names[self._method[total].args[0]], live[total]) for total in stage.totals)
            fields["totals"] = tuple(Call("runtime.Total", key, term, self._when(when)) for key, term, when in terms)
        if stage.torch.when:
            fields["torch_code"] = self._torch_code(index, stage.torch, stage.only_multiplies)
        return Call("runtime.Stage", **fields)

    def _torch_code(self, index: int, block: Block, only_multiplies: Guard) -> Call:
        def handed_over(accesses: tuple[Access, ...]) -> dict[str, Code]:
            return self._guards((self._names[a.symbol], a.when) for a in accesses if a.memory is not Memory.TENSOR)

        found = [(self._method[s].op, g) for s, g in block.live.items() if self._method[s].op in op.DECOMPOSITIONS]
        decomposes = any_of(guard for _, guard in found)
        may_fail = any_of(guard for operation, guard in found if operation in (op.EIGH, op.SVD))
        optional = {
            "loads": self._tensors(block.reads),
            "stores": self._tensors(block.writes),
            "decomposes": decomposes and self._when(decomposes),
            "may_fail": may_fail and self._when(may_fail),
            "only_multiplies": only_multiplies and self._when(only_multiplies),
        }
        return Call(
            "runtime.TorchCode",
            function=Code(f"{self._stem}_eager.after_stage_{index}"),
            when=self._when(block.when),
            reads=handed_over(block.reads),
            writes=handed_over(block.writes),
            **{name: value for name, value in optional.items() if value},
        )

    def _tensors(self, accesses: tuple[Access, ...]) -> dict[str, Code]:
        names = self._plan.tensor_names
        return self._guards((names[a.index], a.when) for a in accesses if a.memory is Memory.TENSOR)

    def _sweep(self, sweep: Sweep) -> Call:
        fields: dict[str, Any] = {
            "domain": sweep.domain.name.lower(),
            "when": self._when(sweep.block.when),
            "loads": self._tensors(sweep.block.reads),
            "stores": self._tensors(sweep.block.writes),
        }
        if sweep.reductions:
            fields["reductions"] = tuple(map(self._reduction, sweep.reductions))
        return Call("runtime.Sweep", **fields)

    def _reduction(self, access: Access) -> Call:
        statement = self._method[access.symbol]
        axis = None if access.role is Role.WHOLE else statement.detail
        return Call("runtime.Reduction", self._names[access.symbol], statement.op.name, axis, self._when(access.when))
