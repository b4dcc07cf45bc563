"""The functional form's interface: containers, further methods, state as flat tensors, and bad input."""

import copy
import pickle

import numpy as np
import pytest
import torch

from optdsl.optim import SGD, AdamW, AdamWScheduleFree, Lamb, Lion, Muon, Prodigy, RAdam, SophiaG

assert_close = torch.testing.assert_close


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_burns_two_steps():
    lion = Lion.functional(betas=(0.9, 0.99), weight_decay=0.1)
    tensor, state = lion.step(0.1, torch.tensor([1.0, -2, 3]), torch.tensor([0.5, -0.25, 0]), None)
    assert_close(tensor, torch.tensor([0.89, -1.88, 2.97]))
    assert_close(state["exp_avg"], torch.tensor([0.005, -0.0025, 0]), rtol=0, atol=1e-8)
    tensor, state = lion.step(0.1, tensor, torch.tensor([-0.1, 0.5, -2]), state)
    assert_close(tensor, torch.tensor([0.9811, -1.9612, 3.0403]))
    assert_close(state["exp_avg"], torch.tensor([0.00395, 0.002525, -0.02]), rtol=0, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_matches_torch(dtype):
    param = torch.randn(3, 4, dtype=dtype).T
    adamw, reference = AdamW.functional(lr=0.1, amsgrad=True), torch.optim.AdamW([param], lr=0.1, amsgrad=True)
    tensor, state = param.clone(), None
    for _ in range(5):
        param.grad = torch.randn_like(param)
        reference.step()
        tensor, state = adamw.step(None, tensor, param.grad, state)
    assert_close(tensor, param, rtol=0, atol=1e-14)


@pytest.mark.parametrize("make_betas", [list, np.array])
def test_it_is_immutable_and_copies(make_betas):
    betas = make_betas([0.5, 0.75])
    lion = Lion.functional(betas=betas)
    betas[1] = 0
    with pytest.raises(AttributeError):
        lion.betas = (0, 0)
    for other in (lion, lion.clone(), copy.copy(lion), copy.deepcopy(lion), pickle.loads(pickle.dumps(lion))):
        assert other == lion
        assert hash(other) == hash(lion)
        assert other.step(1, torch.ones(()), torch.ones(()), None)[1]["exp_avg"] == 0.25
    assert repr(lion) == "Lion.functional(lr=0.0001, betas=(0.5, 0.75), weight_decay=0.0, maximize=False)"


def test_a_subclass_with_its_own_constructor_has_the_rules_form():
    class Gentle(Lion):
        def __init__(self, params):
            super().__init__(params, lr=1e-6)

    assert Gentle.functional() == Lion.functional()


def test_lists_and_dicts_equal_single_tensors():
    lamb, tied = Lamb.functional(), torch.randn(2, 3)
    tensors = {"a.weight": tied, "b.weight": tied, "step": torch.ones(1).expand(4), "frozen": torch.randn(2)}
    grads = {name: torch.randn(tensor.shape) for name, tensor in reversed(tensors.items())} | {"frozen": None}
    expected = {name: lamb.step(0.1, tensors[name], grads[name], None) for name in tensors}
    new, state = lamb.step(0.1, tensors, grads, None)
    assert_equal({name: (new[name], state[name]) for name in new}, expected)
    assert new["frozen"] is tensors["frozen"]
    assert state["frozen"] is None
    as_lists = lamb.step(0.1, iter(tensors.values()), tuple(grads[name] for name in tensors), None)
    assert_equal(as_lists, (list(new.values()), list(state.values())))
    assert_equal(lamb.state_unflatten("", lamb.state_flatten("", state), "cpu"), state)
    assert lamb.step(0.1, [], [], None) == ([], [])


def test_a_tensor_that_starts_late_joins_the_shared_state():
    params = [torch.randn(3), torch.randn(3)]
    tensors, state = copy.deepcopy(params), None
    prodigy, optimizer = Prodigy.functional(d0=0.01), Prodigy(params, d0=0.01, backend="eager")
    for active in (0, 0, 0, 0, 1, 1, 0):
        for index, param in enumerate(params):
            param.grad = param.clone() if index == active else None
        tensors, state = prodigy.step(1, tensors, [param.grad for param in params], state)
        optimizer.step()
    assert_close(tensors, params)
    assert state[1]["d"] == state[0]["d"] == pytest.approx(optimizer.param_groups[0]["d"])
    assert state[0]["d"] > 0.01


def test_momentum_may_start_late():
    tensor, state = SGD.functional().step(1, torch.zeros(1), torch.ones(1), None)
    tensor, state = SGD.functional(momentum=0.5, dampening=0.5).step(1, tensor, torch.ones(1), state)
    assert (tensor, state["momentum_buffer"], state["step"]) == (-2, 1, 2)


def test_eval_and_train_equal_the_classs():
    param = torch.randn(5)
    rule, optimizer = AdamWScheduleFree.functional(lr=0.1), AdamWScheduleFree([param], lr=0.1, backend="eager")
    tensor, state = rule.eval(param.clone(), None)
    for _ in range(3):
        param.grad = torch.randn(5)
        optimizer.step()
        tensor, state = rule.step(None, tensor, param.grad, state)
    for mode in ("train", "eval", "eval", "train", "eval"):
        getattr(optimizer, mode)()
        tensor, state = getattr(rule, mode)(tensor, state)
        assert_equal(tensor, param)
        assert state["step"] == 3
    with pytest.raises(RuntimeError, match="eval mode"):
        rule.step(None, tensor, tensor, rule.state_unflatten("w", rule.state_flatten("w", state), "cpu"))
    assert not hasattr(AdamW.functional(), "eval")


def test_a_method_with_a_gradient_equals_the_classs():
    param = torch.randn(5)
    sophia, optimizer = SophiaG.functional(lr=0.1), SophiaG([param], lr=0.1, backend="eager")
    tensor, state = param.clone(), None
    for _ in range(3):
        param.grad = torch.randn(5)
        optimizer.update_hessian()
        tensor, state = sophia.update_hessian(tensor, param.grad, state)
        state = sophia.state_unflatten("w", sophia.state_flatten("w", state), "cpu")
        optimizer.step()
        tensor, state = sophia.step(None, tensor, param.grad, state)
    assert_equal((tensor, state), (param, optimizer.state[param]))


def three_steps(functional, lr, tensor):
    state = None
    for _ in range(3):
        tensor, state = functional.step(lr, tensor, tensor.sin(), state)
    return tensor


def test_any_numeric_hyperparameter_has_first_and_second_derivatives():
    def train(lr, beta, decay, tensor):
        return three_steps(AdamW.functional(betas=(beta, 0.9), weight_decay=decay), lr, tensor)

    inputs = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.1, 0.8, 0.2, [1.0, -2.0])]
    assert torch.autograd.gradcheck(train, inputs)
    assert torch.autograd.gradgradcheck(train, inputs)


def test_a_float32_hyperparameter_is_computed_with_in_float64():
    beta2, tensor = torch.tensor(0.9999), torch.randn(5, dtype=torch.float64)
    results = []
    for radam in (RAdam.functional(betas=(0.9, beta2)), RAdam.functional(betas=(0.9, beta2.item()))):
        state = None
        for _ in range(8):
            result, state = radam.step(1.0, tensor, tensor, state)
        results.append(result)
    assert_close(*results, rtol=1e-8, atol=0)


def test_torch_func_transforms():
    adamw, tensors, lr = AdamW.functional(), torch.randn(4, 3), torch.tensor(0.1, requires_grad=True)
    batched = torch.func.vmap(lambda tensor: three_steps(adamw, 0.1, tensor))(tensors)
    assert_close(batched, torch.stack([three_steps(adamw, 0.1, tensor) for tensor in tensors]))
    by_func = torch.func.grad(lambda lr: three_steps(adamw, lr, tensors).square().sum())(lr)
    assert_close(by_func, torch.autograd.grad(three_steps(adamw, lr, tensors).square().sum(), lr)[0])


def test_stochastic_rounding_under_torch_func():
    adamw, tensors, vmap = AdamW.functional(), torch.randn(2, 4, 30).bfloat16(), torch.func.vmap
    expected = torch.stack([three_steps(adamw, 0.1, row) for row in tensors.flatten(0, 1)]).view_as(tensors)
    assert torch.equal(vmap(vmap(lambda row: three_steps(adamw, 0.1, row)), 1, 1)(tensors), expected)
    loss, lr = (lambda lr: three_steps(adamw, lr, tensors).float().sum()), torch.tensor(0.1)
    assert_close(torch.func.jacfwd(loss)(lr), torch.func.grad(loss)(lr), rtol=0.02, atol=0)


def test_state_moves_between_devices():
    lion, tensor = Lion.functional(), torch.ones(3)
    _, state = lion.step(0.1, tensor, tensor, None)
    moved = lion.to_device(state, "meta")
    assert (state["exp_avg"].device.type, moved["exp_avg"].device.type, moved["step"]) == ("cpu", "meta", 1)
    assert lion.step(0.1, tensor.to("meta"), tensor.to("meta"), moved)[0].is_meta
    assert lion.state_unflatten("w", lion.state_flatten("w", state), "meta")["exp_avg"].is_meta
    assert lion.to_device(None, "meta") is None
    assert lion.to_device([state, None], "meta")[1] is None


def test_flat_names_and_prefixes():
    lion = Lion.functional()
    _, state = lion.step(0.1, torch.ones(2, 3).T, torch.ones(2, 3, requires_grad=True).T, None)
    flat = lion.state_flatten("layer10.weight", state)
    assert flat.keys() == {"layer10.weight.step", "layer10.weight.exp_avg"}
    assert all(value.is_contiguous() and not value.requires_grad for value in flat.values())
    flat |= lion.state_flatten("layer10.weight.scale", lion.step(0.1, torch.ones(1), torch.ones(1), None)[1])
    assert_equal(lion.state_unflatten("layer10.weight", flat, "cpu"), state)
    assert lion.state_unflatten("layer1", flat, "cpu") is None
    assert lion.state_flatten("w", None) == {}


def test_a_tensor_whose_whole_state_was_lost_is_named():
    lion, tensors = Lion.functional(), {"a": torch.ones(1), "b": torch.ones(1)}
    flat = lion.state_flatten("model", lion.step(0.1, tensors, tensors, None)[1])
    state = lion.state_unflatten("model", {key: value for key, value in flat.items() if ".b." not in key}, "cpu")
    with pytest.raises(ValueError, match="state has no entry 'b'"):
        lion.step(0.1, tensors, tensors, state)


ONES = torch.ones(3)
STATE = {"step": torch.tensor(1.0), "exp_avg": ONES, "exp_avg_sq": ONES}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.1, ONES, ONES, STATE | {"exp_avg": torch.ones(1)}), r"'exp_avg' .* has shape \(1,\), not \(3,\)"),
        ((0.1, ONES, ONES, STATE | {"exp_avg": ONES.long()}), "'exp_avg' .* has dtype torch.int64"),
        ((0.1, ONES, ONES, STATE | {"exp_avg": ONES.to("meta")}), "'exp_avg' .* is on meta"),
        ((0.1, ONES, ONES, STATE | {"exp_avg": None}), "'exp_avg' .* not a tensor"),
        ((0.1, ONES, ONES, STATE | {"step": ONES}), "'step' .* has shape"),
        ((0.1, ONES, ONES, STATE | {"momentum": ONES}), "'momentum' .* is not one that this rule keeps"),
        ((0.1, ONES, ONES, {"step": torch.tensor(1.0), "exp_avg": ONES}), "'exp_avg_sq' .* is missing"),
        ((0.1, ONES, ONES, {"exp_avg": ONES, "exp_avg_sq": ONES}), "'step' .* is missing"),
        ((0.1, ONES, ONES, [STATE]), "state .* must be a dict or None"),
        ((0.1, ONES, torch.ones(1), None), r"grad .* has shape \(1,\)"),
        ((0.1, ONES, ONES.to_sparse(), None), "grad .* is sparse"),
        ((0.1, ONES, ONES.cfloat(), None), "grad .* has dtype"),
        ((0.1, ONES, [ONES], None), "grad .* is a list"),
        ((0.1, ONES.long(), ONES, None), "torch.int64"),
        ((0.1, ONES.to_sparse(), ONES, None), "sparse"),
        ((0.1, [ONES, ONES], [ONES], None), "grad must be a list with one entry for each of the 2"),
        ((0.1, [ONES], [ONES], STATE), "state has no entry '0'"),
        ((0.1, {"w": ONES}, [ONES], None), "grad must be a dict"),
        ((0.1, {"w": ONES}, {"v": ONES}, None), "grad has no entry 'w'"),
        ((0.1, {"w": ONES}, {"w": ONES, "v": ONES}, None), "grad has an entry 'v'"),
        ((0.1, {"w": [ONES]}, {"w": [ONES]}, None), "tensor 'w' is a list"),
        ((0.1, 1.0, 1.0, None), "tensor must be a tensor"),
        ((-0.1, ONES, ONES, None), "lr=-0.1"),
        (("1e-3", ONES, ONES, None), "lr must be a number"),
        ((ONES, ONES, ONES, None), "lr"),
    ],
)
def test_a_bad_step_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AdamW.functional().step(*arguments)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="betas"):
        Lion.functional(betas=(0.9, 1.5))
    with pytest.raises(TypeError, match="not 'state_dtype'"):
        Lion.functional(state_dtype="int8")
    with pytest.raises(ValueError, match=r"'bias' of shape \(3,\)"):
        Muon.functional().step(0.1, {"bias": ONES}, {"bias": ONES}, None)
