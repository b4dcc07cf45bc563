"""The choice of cases from a grid."""

from itertools import product

from tests.support.sample import covering


def test_each_value_of_each_argument_is_taken_in_few_cases():
    grid = {case: set(enumerate(case)) for case in product("ab", range(5), (True, False, None))}
    chosen = covering(grid)
    assert [set(values) for values in zip(*chosen, strict=True)] == [{"a", "b"}, {0, 1, 2, 3, 4}, {True, False, None}]
    assert len(chosen) == 5
