"""A parameter with chunks is stepped as those chunks would be, if each were a parameter."""

import copy
import gc

import optdsl_generated
import pytest
import torch

from optdsl import optim
from optdsl.runtime.params import draws
from optdsl.testing._subject import supply
from tests.runtime.test_stacks import Iterated
from tests.support.same_bits import assert_same_bits
from tests.support.settings import fixed_noise, soon
from tests.triton.problem import INTERPRETER, random

# The parameter's shape, its group's keys, and whether a kernel can take it.
CUTS = {
    "equal": ((12, 5), {"chunks": 3}, True),
    "sizes": ((12, 7), {"chunks": (6, 3, 3)}, True),
    "each": ((3, 4, 5), {"chunks": "each"}, True),
    "tall and wide": ((12, 5), {"chunks": [8, 4]}, None),
    "columns": ((4, 12), {"chunks": 3, "chunk_dim": -1}, True),
    "each in the middle": ((4, 3, 5), {"chunks": "each", "chunk_dim": 1}, True),
}
# Chunks whose matrices have one element, with and without gaps between those.
POINTS = [((6, 2, 1, 1), 1), ((6, 1, 2), 2), ((6, 2, 1), 1), ((6, 3, 1, 1), 0)]
NOT_ELEMENTWISE = [name for name in optdsl_generated.__all__ if not getattr(optim, name)._rule.is_elementwise]


def apart(tensor, chunks, chunk_dim=0):
    if chunks == "each":
        return list(tensor.unbind(chunk_dim))
    return list(tensor.chunk(chunks, chunk_dim) if isinstance(chunks, int) else tensor.split(list(chunks), chunk_dim))


def both_ways(cls, shape, keys, backend, dtype=torch.float64, steps=3, **options):
    """A chunked parameter beside a whole one, and the same chunks as parameters. Returns weights and optimizers."""
    param, other = random([shape, (4, 4)], 0, dtype)
    pieces = [piece.clone(memory_format=torch.contiguous_format) for piece in apart(param, **keys)]
    chunked = cls([{"params": [param], **keys}, {"params": [other]}], backend=backend, **options)
    separate = cls([*pieces, twin := other.clone()], backend=backend, **options)
    for step in range(steps):
        param.grad, other.grad = random([shape, (4, 4)], 1 + step, dtype)
        for each, gradient in zip([*pieces, twin], [*apart(param.grad, **keys), other.grad], strict=True):
            each.grad = gradient.contiguous()
        for optimizer in (chunked, separate):
            optimizer.step(**supply(optimizer))
            for method in sorted(method.name for method in cls._rule.methods[1:]) if step == 1 else ():
                getattr(optimizer, method)()
    return [*apart(param, **keys), other], [*pieces, twin], chunked


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("name", NOT_ELEMENTWISE)
def test_chunks_equal_separate_parameters(name, backend, monkeypatch):
    monkeypatch.setattr(draws, "normal", fixed_noise)  # each chunk and each parameter has a stream of its own
    cls = getattr(optim, name)
    options = soon(cls) | {"max_grad_norm": 3.0}
    if name == "Kron" and backend == "c":
        options["preconditioner_update_probability"] = 0.01  # its kernel draws by itself
    for cut, (shape, keys, has_kernel) in CUTS.items():
        if name == "SOAP":  # rounding would turn the null space of a larger factor
            options["max_precond_dim"] = 3 if cut == "tall and wide" else 6
        found, expected, optimizer = both_ways(cls, shape, keys, backend, **options)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12, msg=lambda text, k=keys: f"{k}: {text}")
        assert has_kernel is None or optimizer.backends_used == ({backend} if has_kernel else {backend, "eager"})


@INTERPRETER
@pytest.mark.parametrize(
    ("name", "cut"), [("Lamb", "sizes"), ("Adafactor", "each"), ("NorMuon", "equal"), ("NorMuon", "columns")]
)
def test_on_triton(name, cut):
    found, expected, optimizer = both_ways(getattr(optim, name), *CUTS[cut][:2], "triton", torch.float32, steps=2)
    assert_same_bits(found, expected)
    assert optimizer.backends_used == {"triton"}


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize(
    ("shape", "keys", "dtype"),
    [
        ((5, 6), {"chunks": "each"}, torch.float64),
        ((6,), {"chunks": "each"}, torch.float64),
        ((6, 4), {"chunks": 2}, torch.complex128),
    ],
    ids=["rows", "numbers", "complex"],
)
def test_chunks_of_other_ranks_and_types(shape, keys, dtype, backend):
    for cls in (optim.Lamb, optim.NovoGrad):
        torch.testing.assert_close(*both_ways(cls, shape, keys, backend, dtype)[:2], rtol=1e-9, atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*unsuitable storage")
@pytest.mark.parametrize(
    ("shape", "keys", "has_kernel"),
    [
        ((48, 300), {"chunks": (24, 12, 12)}, True),
        ((3, 8, 256), {"chunks": "each"}, True),
        ((3, 16, 100), {"chunks": "each"}, False),
        ((48, 300), {"chunks": 3, "chunk_dim": 1}, False),
    ],
)
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_narrow_state_keeps_the_whole_parameters_blocks_and_bits(shape, keys, has_kernel, rounding):
    """Muon's momentum does not depend on the chunks, so it must have the very bits that it has without them."""

    def train(backend, **keys):
        (param,) = random([shape], 0, torch.bfloat16)
        optimizer = optim.Muon([param], 0.1, state_dtype=torch.int8, rounding=rounding, backend=backend, **keys)
        for step in range(3):
            (param.grad,) = random([shape], 1 + step, torch.bfloat16)
            optimizer.step()
        state = {key: value for key, value in optimizer.state[param].items() if key != "param_remainder"}
        return param, state, optimizer.backends_used

    (param, state, used), (eager_param, _, _) = train("c", **keys), train("eager", **keys)
    assert used == {"c" if has_kernel else "eager"} and "momentum_buffer_int8" in state
    assert_same_bits(state, train(*used, chunks=1)[1])
    assert (param != eager_param).float().mean() < 0.02


@pytest.mark.parametrize("cols", [64, 255, 256, 300])
def test_rows_as_chunks_with_8_bit_state(cols):
    def train(backend):
        (param,) = random([(70, cols)], 0)
        start, optimizer = (
            param.clone(),
            optim.AdamMini([param], 0.1, chunks="each", state_dtype="int8", backend=backend),
        )
        for step in range(3):
            (param.grad,) = random([param.shape], 1 + step)
            optimizer.step()
        assert optimizer.backends_used == {backend} and "m_int8" in optimizer.state[param]
        return param - start

    found, expected = train("c"), train("eager")
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", ["Adafactor", "NorMuon", "Prodigy", "NovoGrad"])
def test_the_functional_form_and_a_resumed_run(name, cut):
    (shape, keys, _), cls = CUTS[cut], getattr(optim, name)
    (param,) = random([shape], 0, torch.float64)
    tensor, state, form = param.clone(), None, cls.functional(**keys)
    optimizer = cls([param], **keys)
    for step in range(3):
        (param.grad,) = random([shape], 1 + step, torch.float64)
        resumed = cls([twin := param.clone()], **keys)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        twin.grad = param.grad
        optimizer.step()
        resumed.step()
        tensor, state = form.step(None, tensor, param.grad, state)
        assert_same_bits([twin, resumed.state_dict()], [param, optimizer.state_dict()])
    torch.testing.assert_close(tensor, param, rtol=1e-9, atol=1e-12)
    assert {key: value.shape for key, value in optimizer.state[param].items()}.items() <= {
        key: value.shape for key, value in state.items()
    }.items()


@pytest.mark.parametrize(("cls", "settings"), [(optim.Lamb, {"eps": 0.1}), (Iterated, {})])
def test_autograd_passes_through_chunks(cls, settings):
    param, gradient = random([(4, 3), (4, 3)], 0, torch.float64)
    form = cls.functional(chunks=2, **settings)
    assert torch.autograd.gradcheck(
        lambda p, g: form.step(0.1, p, g)[0], (param.requires_grad_(), gradient.requires_grad_())
    )


def test_the_state_of_each_chunk_has_a_leading_axis_or_is_flat():
    def shapes(chunks):
        optimizer = both_ways(optim.Adafactor, (12, 7), {"chunks": chunks}, "c", steps=1)[2]
        saved = optimizer.state_dict()
        assert [group.get("chunks") for group in saved["param_groups"]] == [None if chunks == 1 else chunks, None]
        return [tuple(saved["state"][0][key].shape) for key in ("step", "row_var", "col_var")]

    assert shapes(1) == [(), (12, 1), (1, 7)]
    assert shapes(3) == [(), (3, 4, 1), (3, 1, 7)]
    assert shapes((6, 3, 3)) == [(), (12,), (21,)]


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_fifty_thousand_chunks_cost_no_python_object_each(backend):
    def objects(rows):
        param, gradient = random([(rows, 4)] * 2, 0)
        param.grad, optimizer = gradient, optim.NovoGrad([param], chunks="each", backend=backend)
        gc.collect()
        before = len(gc.get_objects())
        optimizer.step()
        assert optimizer.backends_used == {backend} and f"chunks: {rows:,}" in optimizer.explain()
        return len(gc.get_objects()) - before

    objects(5)
    assert objects(50_000) < 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chunks": 5}, r"'w' of shape \(12, 4\) has 12 indices along chunk_dim=0, which chunks=5 does not divide"),
        ({"chunks": (6, 5)}, r"chunks=\(6, 5\) does not add up to"),
        ({"chunks": 2, "chunk_dim": 2}, "has no axis chunk_dim=2"),
        ({"chunks": "each"}, r"p.ndim >= 2 .* in chunks of shape \(4,\)"),
        ({"chunks": 2, "chunk_dim": "0"}, "chunk_dim must be a whole number"),
        *(({"chunks": bad}, "chunks must be") for bad in (0, -1, 2.0, True, "all", "3", (), (12, 0))),
    ],
)
def test_bad_chunks_are_named(keys, message):
    with pytest.raises(ValueError, match=message):
        optim.Muon([("w", torch.ones(12, 4))], **keys)


@pytest.mark.parametrize(("saved", "ours"), [(None, 3), (3, None), (3, 2), ((6, 3, 3), (3, 3, 6))])
def test_state_of_other_chunks_is_refused_but_another_librarys_fits_any(saved, ours):
    def checkpoint(cls):
        param, gradient = random([(12, 7)] * 2, 0)
        param.grad, optimizer = gradient, cls([param], chunks=saved)
        optimizer.step()
        return optimizer.state_dict()

    for cls in (optim.NorMuon, optim.Muon):
        with pytest.raises(ValueError, match="was saved with chunks="):
            cls([torch.ones(12, 7)], chunks=ours).load_state_dict(checkpoint(cls))
    (muon := optim.Muon([torch.ones(12, 7)], chunks=ours)).load_state_dict(
        checkpoint(lambda params, chunks: torch.optim.Muon(params))
    )
    assert muon.param_groups[0].get("chunks") == ours


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=INTERPRETER)])
@pytest.mark.parametrize(("shape", "chunk_dim"), POINTS, ids=str)
def test_chunks_of_one_by_one_matrices(shape, chunk_dim, backend):
    found, _, optimizer = both_ways(optim.Adafactor, shape, keys := {"chunks": 2, "chunk_dim": chunk_dim}, backend)
    _, expected, _ = both_ways(optim.Adafactor, shape, keys, "eager")
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    assert optimizer.backends_used == {backend}
