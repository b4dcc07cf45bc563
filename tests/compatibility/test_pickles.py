"""What earlier releases pickled loads whole and goes on as it did. pickles.py writes the file."""

import pickle

from optdsl.testing import Report
from tests.compatibility import problem
from tests.compatibility.pickles import backends_used, contents, go_on
from tests.compatibility.problem import after, assert_same_move
from tests.compatibility.releases import assert_near, assert_same_values, frozen


@frozen("pickles.pt", "optimizers")
def test_an_optimizer_and_its_scheduler(release, name, run):
    optimizer, params, scheduler = pickle.loads(run["pickle"])
    assert_same_values(optimizer.state_dict(), run["optimizer"])
    assert_same_values(scheduler and scheduler.state_dict(), run["scheduler"])
    start = [param.detach().clone() for param in params]
    later = go_on(optimizer, params, scheduler)
    if name in ("Lookahead kahan", "Scout kahan"):
        assert_near(later, run["later"])
    else:
        assert_same_move(later, run["later"], start, 1e-4)
    assert backends_used(optimizer) == run["backends"]


@frozen("pickles.pt", "functional")
def test_the_functional_form(release, name, run):
    form, tensors, state = pickle.loads(run["pickle"])
    later, _ = problem.functional_steps(form, tensors, state, after())
    assert_same_move(later, run["later"], tensors, 1e-7)


@frozen("pickles.pt", "reports")
def test_a_report_of_check_optimizer(release, name, run):
    (report,) = pickle.loads(run["pickle"])
    assert isinstance(report, Report)
    assert contents(report) == run["contents"]
    assert report["loading"].status == name and report["loading"].claim in str(report)
