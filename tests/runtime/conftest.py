import pytest

from optdsl.runtime.c import library, toolchain


@pytest.fixture
def restart():
    """Forgets the kernels that this process has loaded, now and whenever it is called."""

    def forget():
        library.compiled.cache_clear()
        toolchain.cpu_identity.cache_clear()

    forget()
    yield forget
    forget()
