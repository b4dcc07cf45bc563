"""What the C back end would compile for a rule."""

from unittest import mock

import optdsl_generated
import pytest
import torch

from optdsl.runtime.c import launcher, toolchain

needs_zig = pytest.mark.skipif(not toolchain._zig(), reason="needs the `compiler` extra")


def kernel_source(name, dtype=torch.float32, **options):
    """The source and its macros."""
    param = torch.ones(4, 8, dtype=dtype, requires_grad=True)
    refusal = launcher.UnavailableError("only its source is wanted")
    with mock.patch.object(launcher, "compiled", side_effect=refusal) as compiled, pytest.raises(RuntimeError):
        getattr(optdsl_generated, name)([param], lr=0.01, backend="c", **options).explain()
    return compiled.call_args.args
