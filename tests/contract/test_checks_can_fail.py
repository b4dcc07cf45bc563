"""check_optimizer itself: each check fails for an optimizer with its fault, and says which case failed."""

import copy
import gc

import pytest
import torch

from optdsl.lang import is_new, rule, sqrt
from optdsl.optim import SOAP, AdamW
from optdsl.testing import check_optimizer
from tests.cli.correct_rules import AdaMuon

BROKEN = []


def breaks(check, words):
    def register(cls):
        BROKEN.append(pytest.param(cls, check, words, id=cls.__name__))
        return cls

    return register


class Base(AdamW):
    """Passes every check, until a subclass does something before or after the step."""

    def step(self, closure=None):
        with torch.no_grad():
            self.before()
        loss = AdamW.step(self, closure)
        with torch.no_grad():
            self.after()
        return loss

    def before(self):
        pass

    def after(self):
        pass

    def all(self):
        return [param for group in self.param_groups for param in group["params"]]

    def live(self):
        return [param for param in self.all() if param.grad is not None]


@breaks("missing_gradients", "frozen, then thawed: it was changed")
class DecaysFrozenWeights(Base):
    def after(self):
        for param in self.all():
            param.mul_(0.99)


@breaks("missing_gradients", "the next is 16777216")
class CountsInFloat32(Base):
    def after(self):
        for state in self.state.values():
            state["step"] = state["step"].float()


@breaks("closure", "`.grad` was written")
class WritesGradients(Base):
    def before(self):
        for param in self.live():
            param.grad.add_(param, alpha=0.1)


@breaks("closure", "gradients off")
class CallsTheClosureWithoutGradients(Base):
    def step(self, closure=None):
        loss = closure() if closure else None
        super().step()
        return loss


@breaks("hyperparameters", "a change between steps is missed")
@breaks("schedulers", "not the same as half the rate")
class RemembersTheRate(Base):
    def before(self):
        for group in self.param_groups:
            given = vars(self).setdefault("first", group["lr"])
            group["lr"] = self.defaults["lr"] if "initial_lr" in group else given


@breaks("layouts", "transposed: the parameter no longer lies in its buffer")
class MakesWeightsContiguous(Base):
    def before(self):
        for param in self.live():
            param.data = param.data.contiguous()


@breaks("layouts", "a gradient with other strides: it differs")
class IgnoresStrides(Base):
    def before(self):
        for param in self.live():
            param.grad = param.grad.as_strided(param.shape, param.stride())


@breaks("layouts", "memory beside the parameter was written")
class WritesPastTheEnd(Base):
    def after(self):
        for param in self.live():
            if param.storage_offset() and param.is_contiguous():
                param.as_strided((param.numel() + 1,), (1,))[-1] = 0


@breaks("dtypes", "torch.complex64: it differs from pairs of reals")
class DropsImaginaryParts(Base):
    def before(self):
        for param in self.live():
            if param.is_complex():
                param.grad.imag.zero_()


@breaks("dtypes", "mixed in one group: it differs")
class MisreadsFloat16(Base):
    def before(self):
        for param in self.live():
            if param.dtype is torch.float16:
                param.grad.neg_()


@breaks("dtypes", "no weight moved")
@breaks("moved_tensors", "the other rows were not updated")
class NeverMoves(Base):
    def before(self):
        self.weights = [param.clone() for param in self.all()]

    def after(self):
        for param, weights in zip(self.all(), self.weights, strict=True):
            param.copy_(weights)


@breaks("layouts", "a gradient with other strides: it differs")
class WaitsAndIgnoresStrides(NeverMoves):
    def before(self):
        super().before()
        IgnoresStrides.before(self)

    def after(self):
        if self.state[self.all()[0]]["step"] <= 5:
            super().after()


@breaks("moved_tensors", "p.data = ...: the old memory was written")
class KeepsPointers(Base):
    def after(self):
        for old in vars(self).setdefault("pointers", [param.data for param in self.all()]):
            old.mul_(0.99)


@breaks("version_counter", "it was accepted")
class HidesItsWrites(Base):
    def step(self, closure=None):
        with torch.autograd._unsafe_preserve_version_counter(tuple(self.all())):
            return super().step(closure)


@breaks("refusals", "a sparse gradient: the error came after a change")
class RefusesLate(Base):
    def before(self):
        self.all()[0].mul_(0.99)


@breaks("non_finite", "it left no trace")
class HidesNaN(Base):
    def before(self):
        for param in self.live():
            param.grad.nan_to_num_(0, 0, 0)


@breaks("non_finite", "zero weights: the weights are not finite")
class DividesByTheNorm(Base):
    def before(self):
        for param in self.live():
            param.grad.div_(param.norm())


@breaks("resume", "after 3 steps: the result differs")
@breaks("copies", "deepcopy: the copy goes on differently")
class KeepsStateInAnAttribute(Base):
    def before(self):
        self.count = getattr(self, "count", 0) + 1
        for param in self.live():
            param.grad.mul_(self.count)


@breaks("loading", "a wrong shape: it was accepted")
@breaks("loading", "the input: later steps wrote into it")
@breaks("loading", "a group key that the file lacks: it was dropped")
@breaks("resume", "'step' is saved as torch.float32")
@breaks("refusals", "a parameter listed twice: it was accepted")
class TorchsAdamW(torch.optim.AdamW):
    pass


@breaks("portability", "it changed")
class SavesItsBackEnd(Base):
    def state_dict(self):
        saved = super().state_dict()
        saved["param_groups"][0]["ran_on"] = self._options.backend
        return saved


@breaks("schedulers", "StepLR: it warns")
class HidesStepsFromSchedulers(Base):
    def after(self):
        self._opt_called = False


@breaks("grad_scaler", "claims `_step_supports_amp_scaling` unasked")
class TakesOverTheScaler(Base):
    _step_supports_amp_scaling = True


@breaks("memory", "more objects")
class KeepsAHistory(Base):
    def after(self):
        vars(self).setdefault("history", []).append(copy.copy(self.defaults))


@breaks("memory", "a reference cycle")
class HoldsItself(Base):
    def after(self):
        self.callback = self.after


@breaks("closure", "backend='eager' was demanded")
class RunsElsewhere(Base):
    def after(self):
        self.backends_used = {"c"}


@pytest.fixture(scope="module")
def sound():
    return check_optimizer(Base, backend="eager")


def test_the_base_of_the_broken_ones_passes(sound):
    assert {result.status for result in sound.results} == {"passed"}, str(sound)


def test_each_check_has_a_broken_optimizer(sound):
    assert {case.values[1] for case in BROKEN} == {result.name for result in sound.results}


@pytest.mark.parametrize(("cls", "check", "words"), BROKEN)
def test_the_fault_is_found(cls, check, words):
    report = check_optimizer(cls, checks=[check], **({"backend": "eager"} if issubclass(cls, Base) else {}))
    assert not report and not report.ok
    assert words in report[check].reason
    assert "1 failed" in str(report) and words in str(report)


@pytest.mark.parametrize(
    "options", [{"rounding": "stochastic"}, {"rounding": "kahan"}, {"state_dtype": torch.bfloat16}]
)
def test_a_rule_that_magnifies_rounding_passes_under_any_rounding(options):
    report = check_optimizer(AdaMuon, checks=["dtypes"], signed=False, **options)
    assert report.ok, str(report)


@pytest.mark.parametrize("factor", [0, -1, 2])
def test_a_rule_that_magnifies_rounding_still_fails_for_a_wrong_step_in_bfloat16(factor):
    class Wrong(AdaMuon):
        def step(self):
            narrow = [param for param in self.param_groups[0]["params"] if param.dtype is torch.bfloat16]
            before = [param.detach().clone() for param in narrow]
            super().step()
            for param, weights in zip(narrow, before, strict=True):
                param.detach().copy_(weights.lerp(param.detach(), factor))

    assert "mixed in one group: it differs" in check_optimizer(Wrong, checks=["dtypes"], signed=False)["dtypes"].reason


def wrong_when_transposed(cls, shape, error=0.01):
    class Wrong(cls):
        def step(self):
            super().step()
            for param in self.param_groups[0]["params"]:
                if param.shape == shape and not param.is_contiguous():
                    param.detach().add_(error)

    return Wrong


def test_weights_that_rounding_decides_are_left_out_and_named():
    result = check_optimizer(wrong_when_transposed(SOAP, (17, 259)), checks=["layouts"], backend="eager")["layouts"]
    assert result.status == "passed" and "left out, weights of shape (17, 259)" in result.reason


def test_rounding_is_no_excuse_for_nan():
    report = check_optimizer(wrong_when_transposed(SOAP, (17, 259), torch.nan), checks=["layouts"], backend="eager")
    assert "transposed: it differs" in report["layouts"].reason and not report.ok


def test_the_same_weights_are_compared_once_their_factors_have_full_rank():
    wrong = wrong_when_transposed(SOAP, (17, 259))
    report = check_optimizer(wrong, checks=["layouts"], backend="eager", max_precond_dim=17)
    assert "transposed: it differs" in report["layouts"].reason and not report.ok


def test_steps_that_never_repeat_are_not_blamed_on_rounding():
    generator = torch.Generator().manual_seed(0)

    class Erratic(Base):
        def after(self):
            for param in self.live():
                param.add_(torch.randn(param.shape, generator=generator))

    assert "transposed: it differs" in check_optimizer(Erratic, checks=["layouts"], backend="eager")["layouts"].reason


def test_a_check_that_does_not_apply_is_skipped_with_its_reason():
    report = check_optimizer(torch.optim.SGD, checks=["portability"])
    assert report.ok and report["portability"].status == "skipped" and "back end" in report["portability"].reason


def test_the_callers_modes_and_random_numbers_are_left_alone():
    seed = torch.get_rng_state()
    with torch.inference_mode():
        assert check_optimizer(AdamW, checks=["closure", "version_counter"], backend="eager")
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("cls", "arguments", "error", "words"),
    [
        (AdamW, {"checks": ["resumes"]}, ValueError, "checks must be some of missing_gradients"),
        (AdamW, {"checks": []}, ValueError, "checks must be"),
        (AdamW, {"dtypes": [torch.int8]}, ValueError, "dtypes must be"),
        (AdamW, {"lr": -1}, ValueError, "lr=-1"),
        (AdamW, {"rate": 1}, TypeError, "rate"),
        (list, {}, TypeError, "must make a torch.optim.Optimizer"),
    ],
)
def test_bad_arguments_raise_rather_than_fail_every_check(cls, arguments, error, words):
    with pytest.raises(error, match=words):
        check_optimizer(cls, **arguments)


@rule
def Accumulated(p, g, v, *, lr=0.01):  # noqa: N802
    if is_new(v):
        v = 0.1
    v = v + g * g
    p = p - lr * g / sqrt(v)


def test_pythons_free_lists_filling_up_is_no_leak():
    gc.collect()
    assert check_optimizer(Accumulated, backend="eager", checks=["memory"]).ok
