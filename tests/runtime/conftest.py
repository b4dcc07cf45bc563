import pytest

from optdsl.runtime.c import cpus, library, snapshot


@pytest.fixture
def restart():
    """Forgets the kernels that this process has loaded, now and whenever it is called."""

    def forget():
        library._compiled.cache_clear()
        cpus.native.cache_clear()

    snapshot._look()  # loaded once in a process, and not to be counted with a test's kernels
    forget()
    yield forget
    forget()
