"""Stochastic and Kahan rounding of 16-bit weights and state."""

import pytest
import torch

from optdsl.optim import SGD, AdamW, AdamWScheduleFree, RMSprop

HALVES = [torch.bfloat16, torch.float16]
BACKENDS = ["eager", "c"]


def descend(dtype, backend, steps, start=1.0, update=1e-4, size=4096, **options):
    param = torch.full((size,), start, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = SGD([param], lr=update, backend=backend, **options)
    for _ in range(steps):
        optimizer.step()
    assert optimizer.backends_used == {backend}
    return param.detach()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_add_up(dtype, backend):
    assert (descend(dtype, backend, 1000, size=8, rounding="nearest") == 1).all()
    assert 1 - descend(dtype, backend, 1000, rounding="stochastic").double().mean() == pytest.approx(0.1, rel=0.02)
    assert 1 - descend(dtype, backend, 1000, size=8, rounding="kahan").double() == pytest.approx(0.1, rel=0.02)
    assert 1 - descend(dtype, backend, 1000, size=8, rounding="kahan8").double() == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -1.0])
def test_updates_below_an_eight_bit_remainder_add_up_and_carry_into_the_weight(dtype, start):
    moved = start - descend(dtype, "c", 2000, start, update=2**-18, size=512, rounding="kahan8").double()
    assert moved.mean() == pytest.approx(2000 * 2**-18, rel=0.03)


def test_remainders_convert_between_their_widths():
    def make(rounding):
        param = torch.linspace(1, 2, 999, dtype=torch.bfloat16)
        return param, AdamWScheduleFree([param], lr=0.01, rounding=rounding, backend="eager")

    def exact(param, optimizer, rounding):
        scale, suffix = (1, "") if rounding == "kahan" else (256, "-int8")
        state = optimizer.state[param]
        z = state["z"].float().view(torch.int32) + state["z_remainder" + suffix].int() * scale
        return torch.stack([state["param_remainder" + suffix].int() * scale, z])

    param, saver = make("kahan")
    param.grad = torch.linspace(-1, 1, 999, dtype=torch.bfloat16)
    saver.step()
    (short, between), (long, back) = make("kahan8"), make("kahan")
    between.load_state_dict(saver.state_dict())
    back.load_state_dict(between.state_dict())
    assert torch.equal(exact(long, back, "kahan"), exact(short, between, "kahan8"))
    assert 0 < (exact(long, back, "kahan") - exact(param, saver, "kahan")).abs().max() < 256


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -300.0, 2e-6])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, start):
    start = torch.tensor(start, dtype=dtype)
    below = torch.nextafter(start, start - 1000).item()
    spacing = start.item() - below
    result = descend(dtype, "c", 1, start.item(), 0.3 * spacing, size=100_000, rounding="stochastic")
    assert set(result.tolist()) == {start.item(), below}
    assert (result == below).double().mean().item() == pytest.approx(0.3, abs=0.006)  # four standard deviations


def test_random_bits_are_independent_across_steps_parameters_neighbours_and_seeds():
    def coins(seed):
        params = [torch.ones(50_000, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
        optimizer = SGD([{"params": params, "rounding_seed": seed}], lr=2**-9, rounding="stochastic", backend="c")
        for _ in range(2):
            for param in params:
                param.data.fill_(1)
                param.grad = torch.ones_like(param)
            optimizer.step()
            yield from ((param < 1).float() for param in params)

    rows = [*coins(0), *coins(1)]
    correlations = torch.corrcoef(torch.stack([*rows, rows[0].roll(1), rows[0].roll(256)]))
    assert (correlations - torch.eye(len(correlations))).abs().max() < 0.02


def test_one_elements_weight_and_state_round_independently_over_time():
    param, halfway = torch.ones(4, dtype=torch.bfloat16, requires_grad=True), 2**-9
    optimizer = SGD([param], lr=halfway / (1 - halfway), momentum=0.5, rounding="stochastic", backend="c")
    param.grad = torch.full_like(param, 0.5 - halfway)
    optimizer.step()
    momentum, coins = optimizer.state[param]["momentum_buffer"], []
    for _ in range(4000):
        param.data.fill_(1)
        momentum.fill_(1)
        optimizer.step()
        coins.append(torch.cat([param < 1, momentum < 1]).float())
    correlations = torch.corrcoef(torch.stack(coins, 1))
    assert (correlations - torch.eye(8)).abs().max() < 0.07  # over four standard deviations


def test_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    for backend in BACKENDS:
        descend(torch.bfloat16, backend, 2, rounding="stochastic")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan", "kahan8"])
@pytest.mark.parametrize("dtype", HALVES)
def test_c_and_eager_store_the_same_bits_of_every_kind_of_value(dtype, rounding):
    generator = torch.Generator().manual_seed(0)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).repeat(3)[:-5]
    gradient = (every.float() * torch.randn(every.shape, generator=generator) * 0.1).to(dtype).nan_to_num(1, 1, 1)
    results = []
    for backend in BACKENDS:
        param = every.clone().requires_grad_()
        param.grad = gradient
        optimizer = SGD([param], lr=0.37, rounding=rounding, backend=backend)
        for _ in range(3):
            optimizer.step()
        results.append((param.detach(), dict(optimizer.state[param])))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(results[0][0].isnan(), every.isnan())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bf16_weight_with_its_remainder_is_the_fp32_weight(backend):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(1000, generator=generator).bfloat16()
    narrow, wide = start.clone().requires_grad_(), start.float().requires_grad_()
    optimizers = SGD([narrow], lr=1e-3, rounding="kahan", backend=backend), torch.optim.SGD([wide], lr=1e-3)
    for _ in range(200):
        narrow.grad = torch.randn(1000, generator=generator).bfloat16()
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    joined = narrow.detach().float().view(torch.int32) + optimizers[0].state[narrow]["param_remainder"]
    torch.testing.assert_close(joined.view(torch.float32), wide.detach(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rounding", ["kahan", "kahan8"])
def test_a_weight_pruned_under_its_remainder_stays_near_zero(dtype, rounding, backend):
    param = torch.linspace(-1, 1, 512).to(dtype).requires_grad_()
    param.grad = torch.ones_like(param)
    optimizer = SGD([param], lr=1e-4, rounding=rounding, backend=backend)
    optimizer.step()
    param.data.zero_()
    param.grad.zero_()
    optimizer.step()
    assert (param.abs() < 1e-7).all()


@pytest.mark.parametrize(("rounding", "expected"), [("nearest", 0.25), ("stochastic", 0.95), ("kahan", 0.95)])
def test_a_slow_bf16_average_stalls_only_under_nearest_rounding(rounding, expected):
    param = torch.zeros(2048, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = RMSprop([param], lr=0.0, alpha=0.999, rounding=rounding, backend="c")
    for _ in range(3000):
        optimizer.step()
    assert optimizer.state[param]["square_avg"].double().mean().item() == pytest.approx(expected, abs=0.005)


def test_options_apply_per_group():
    params = [torch.ones(64, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    groups = [{"rounding": "kahan"}, {"state_dtype": torch.float32}, {}]
    optimizer = AdamW([{"params": [p], **group} for p, group in zip(params, groups, strict=True)], backend="eager")
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert ["param_remainder" in optimizer.state[p] for p in params] == [True, False, False]
    assert [optimizer.state[p]["exp_avg"].dtype for p in params] == [torch.bfloat16, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("backend", BACKENDS)
def test_switching_modes_does_not_walk_the_weights_away(backend):
    generator = torch.Generator().manual_seed(0)
    param = torch.randn(4096, generator=generator).bfloat16()
    optimizer = AdamWScheduleFree([param], lr=0.1, rounding="stochastic", backend=backend)
    for _ in range(10):
        param.grad = torch.randn(4096, generator=generator).bfloat16()
        optimizer.step()
    before = param.float()
    for _ in range(100):
        optimizer.eval()
        optimizer.train()
    assert (param - before).norm() < torch.finfo(torch.bfloat16).eps * before.norm()


def test_a_remainder_goes_when_its_weight_no_longer_has_one():
    model = torch.nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
    optimizer = AdamWScheduleFree(model.parameters(), rounding="kahan")

    def remainders_after_a_step():
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        return {key for key in optimizer.state[model.weight] if key.endswith("remainder")}

    assert remainders_after_a_step() == {"param_remainder", "z_remainder"}
    optimizer.param_groups[0]["rounding"] = "stochastic"
    assert not remainders_after_a_step()
    optimizer.param_groups[0]["rounding"] = "kahan"
    assert remainders_after_a_step()
    model.float()
    assert not remainders_after_a_step()
