"""What the contract's tests share: the list of rules, and the demand that checks pass rather than are skipped."""

import zlib

import optdsl_generated

from optdsl.testing import check_optimizer
from tests.support.sample import IS_EXHAUSTIVE

RULES = sorted(optdsl_generated.__all__)


def share(name, choices):
    """One of `choices` for this rule, which stays the same when other rules are added."""
    return list(choices) if IS_EXHAUSTIVE else [choices[zlib.crc32(name.encode()) % len(choices)]]


def assert_passes(cls, backend, **kwargs):
    report = check_optimizer(cls, backend=backend, **kwargs)
    assert {result.status for result in report.results} == {"passed"}, str(report)
    assert report.backends_used == {backend}
    return report
