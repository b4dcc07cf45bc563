"""What a spec imports: `rule`, the operations, the annotations and the shared helpers."""

# Each module's `__all__` is its part of the language; the compiler reads the same lists.
from optdsl.lang.decorator import *  # noqa: F403
from optdsl.lang.helpers import *  # noqa: F403
from optdsl.lang.operations import *  # noqa: F403
from optdsl.lang.types import *  # noqa: F403
