"""The state dicts of earlier releases still load, and go on as they did. freeze.py writes the files."""

from optdsl import optim
from tests.compatibility import problem
from tests.compatibility.problem import after, assert_same_move, train
from tests.compatibility.releases import assert_near, assert_same_values, frozen
from tests.support.same_bits import assert_same_bits

# Their products are in bfloat16, and so depend on the CPU.
WITH_PRODUCTS = ("AdaMuon", "GramMuon", "Muon", "NorMuon", "Scion")


def resumed(run):
    return [weight.clone().requires_grad_() for weight in run["weights"]]


@frozen("runs.pt", "rules")
def test_a_checkpoint_of_each_rule(release, name, run):
    params = resumed(run)
    optimizer = getattr(optim, name)(params, backend="eager")
    optimizer.load_state_dict(run["optimizer"])
    share = 0.05 if name in WITH_PRODUCTS else 1e-7
    assert_same_move(train(optimizer, params, after()), run["later"], run["weights"], share)


@frozen("runs.pt", "formats")
def test_storage_formats_wrappers_and_the_scheduler(release, name, run):
    params = resumed(run)
    optimizer = problem.FORMATS[name][2](params, "c")
    scheduler = problem.scheduled(optimizer)
    optimizer.load_state_dict(run["optimizer"])
    scheduler.load_state_dict(run["scheduler"])
    loaded = optimizer.state_dict()
    if loaded["param_groups"][0]["optdsl"] == run["optimizer"]["param_groups"][0]["optdsl"]:  # the same format
        assert_same_bits(loaded, run["optimizer"])
    # In 16 bits this is less than one rounding, so the random bits and the codes must be what they were.
    assert_same_move(train(optimizer, params, after(), scheduler), run["later"], run["weights"], 1e-4)


@frozen("runs.pt", "functional")
def test_flat_state_of_the_functional_form(release, name, run):
    form = getattr(optim, name).functional()
    state = [form.state_unflatten(f"w{place}", run["flat"]) for place in range(len(run["weights"]))]
    later, _ = problem.functional_steps(form, run["weights"], state, after())
    assert_same_move(later, run["later"], run["weights"], 1e-7)


@frozen("wrappers.pt")
def test_wrappers_on_16_bit_weights(release, name, run):
    params = resumed(run)
    optimizer = getattr(optim, run["wrapper"])(optim.AdamW(params, backend="c", rounding=run["rounding"]), 1.0, 2)
    optimizer.load_state_dict(run["optimizer"])
    assert_same_values(optimizer.state_dict(), run["optimizer"])
    assert_near(train(optimizer, params, after()), run["later"])
