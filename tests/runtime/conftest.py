import pytest

from optdsl.runtime.c import launcher, toolchain


@pytest.fixture
def restart():
    """Forgets the kernels that this process has loaded, now and whenever it is called."""

    def forget():
        launcher._build.cache_clear()
        toolchain.cpu_identity.cache_clear()

    forget()
    yield forget
    forget()
