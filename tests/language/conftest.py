import pytest

from tests.support.spec_text import ROUTES, write


@pytest.fixture(params=ROUTES)
def route(request):
    """From a spec's path to a module of optimizers: by `optdsl build`, and by running the file."""
    return ROUTES[request.param]


@pytest.fixture
def define(route, tmp_path):
    """From a spec's text to its rule `R`."""
    return lambda text: route(write(tmp_path, text)).R
