"""`create_optimizer` on plain torch modules: the assignment, its arguments, and what it returns."""

import copy
import doctest
import io
import itertools
import pickle

import optdsl_generated
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

from optdsl.lang import Matrix, norm, rule
from optdsl.optim import (
    AdamMini,
    AdamW,
    Averaged,
    Combined,
    Lion,
    Lookahead,
    Monitored,
    Muon,
    OrthoGrad,
    ScheduleFree,
    TrainerFactory,
    create,
    create_optimizer,
)
from tests.support.assignment import assignment
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*(has no effect|lr_scheduler.step)")


def module(**parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)
    return made


def network():
    """Each name suggests what the parameter is not."""
    torch.manual_seed(0)
    return module(
        proj=(1, 5, 4),
        experts=nn.Conv1d(4, 4, 3, bias=False),
        hidden=nn.Embedding(9, 4),
        lm_head=nn.Linear(4, 12),
        conv=module(bias=(3, 4, 6)),
        norm=nn.Linear(12, 9, bias=False),
    )


UNDER_MUON = {
    "proj": "AdamW",
    "experts.weight": "Muon",
    "hidden.weight": "AdamW",
    "lm_head.weight": "Muon",
    "lm_head.bias": "AdamW undecayed",
    "conv.bias": "Muon each",
    "norm.weight": "AdamW",
}


def feed(model, optimizer, steps, scheduler=None):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            param.grad = torch.randn(param.shape, generator=generator)
        optimizer.step()
        if scheduler:
            scheduler.step()


def group_of(optimizer, name):
    return next(group for group in optimizer.param_groups if name in group["param_names"])


def test_the_docstring_holds():
    result = doctest.testmod(create)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("given", ["muon", "MUON", Muon])
def test_modules_decide_and_names_do_not(given):
    assert assignment(create_optimizer(network(), given)) == UNDER_MUON


def test_it_steps_as_the_groups_written_by_hand_do():
    ours, theirs = network(), network()
    feed(ours, create_optimizer(ours, "muon", lr=0.02, max_grad_norm=0.5, fallback={"lr": 0.003}), range(3))
    matrices = [
        {"params": [theirs.experts.weight, theirs.lm_head.weight], "chunks": 1},
        {"params": [theirs.conv.bias], "chunks": "each"},
    ]
    others = [
        {"params": [theirs.proj, theirs.hidden.weight, theirs.norm.weight], "weight_decay": 0.1},
        {"params": [theirs.lm_head.bias], "weight_decay": 0.0},
    ]
    feed(theirs, Combined(Muon(matrices, lr=0.02), AdamW(others, lr=0.003), max_grad_norm=0.5), range(3))
    assert_same_bits(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("again", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_convolution_is_not_refused_and_a_stack_that_is_added_later_is(again):
    model, optimizer = again((model := network(), create_optimizer(model, "muon")))
    feed(model, optimizer, range(1))
    model.later = nn.Parameter(torch.ones(2, 3, 4))
    optimizer.optimizers[0].add_param_group({"params": [("later", model.later)]})
    with pytest.raises(ValueError, match=r"'later' .* has three axes"):
        feed(model, optimizer, range(1))


@pytest.mark.parametrize("name", optdsl_generated.__all__)
def test_every_rule_gets_what_it_accepts(name):
    model, kind = network(), getattr(optdsl_generated, name)
    optimizer = create_optimizer(model, name.lower(), backend="eager")
    try:
        kind([torch.ones(4)])
    except ValueError:
        assert [type(member) for member in optimizer.optimizers] == [kind, AdamW]
    else:
        assert type(optimizer) is kind
    assert assignment(optimizer).keys() == UNDER_MUON.keys()
    assert group_of(optimizer, "lm_head.bias").get("weight_decay", 0) == 0
    assert "once it has gradients" in optimizer.explain()  # which would warn of three axes


@pytest.mark.parametrize(
    ("name", "chunks"),
    [("adamw", None), ("nadam", None), ("adamwschedulefree", None), ("prodigy", None), ("lamb", "each")],
)
def test_a_stack_gets_chunks_only_where_they_change_the_update(name, chunks):
    groups = create_optimizer(network(), name).param_groups
    assert [(group["param_names"], group["chunks"]) for group in groups if "chunks" in group] == (
        [(["conv.bias"], chunks)] if chunks else []
    )


@rule
def Normalised(p: Matrix, g, *, lr=0.1):  # noqa: N802
    p = p - lr * g / norm(g)


@rule
def OnlyMatrices(p: Matrix, g, *, lr=0.1, vectors_too=False):  # noqa: N802
    assert vectors_too or p.ndim >= 2
    p = p - lr * g / norm(g)


def test_a_matrix_rule_that_accepts_vectors_and_has_no_weight_decay_takes_everything():
    optimizer = create_optimizer(network(), Normalised)
    chunked = {"proj": "Normalised each", "conv.bias": "Normalised each"}
    assert assignment(optimizer) == dict.fromkeys(UNDER_MUON, "Normalised") | chunked
    assert not any("weight_decay" in group for group in optimizer.param_groups)
    with pytest.raises(ValueError, match=r"'hidden\.\*' go to Normalised, which has no 'weight_decay'"):
        create_optimizer(network(), Normalised, overrides={"hidden.*": {"weight_decay": 0.1}})


def test_the_rule_is_asked_with_its_hyperparameters():
    assert assignment(create_optimizer(network(), OnlyMatrices))["lm_head.bias"] == "AdamW undecayed"
    assert type(create_optimizer(network(), OnlyMatrices, vectors_too=True)) is OnlyMatrices


class OwnConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel_size, self.filters = 3, nn.Parameter(torch.randn(4, 5, 3))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.ConvTranspose1d(4, 5, 3, bias=False), ["Muon"]),
        (lambda: nn.Conv1d(4, 1, 3, bias=False), ["Muon"]),
        (lambda: nn.Conv2d(4, 5, 3, bias=False), ["Muon"]),
        (OwnConvolution, ["Muon"]),
        (lambda: nn.Bilinear(4, 5, 3, bias=False), ["Muon"]),
        (lambda: nn.Linear(4, 1, bias=False), ["Muon"]),
        (lambda: nn.EmbeddingBag(4, 5), ["AdamW"]),
        (lambda: nn.LayerNorm((3, 4, 5), bias=False), ["AdamW undecayed"]),
        (lambda: module(scale=(), token=(1, 1, 4)), ["AdamW undecayed"] * 2),
        (lambda: nn.ParameterList([torch.ones(3, 4, 5)]), ["Muon each"]),
        (lambda: parametrizations.weight_norm(nn.Conv1d(4, 5, 3, bias=False)), ["AdamW undecayed", "Muon"]),
        (lambda: nn.utils.weight_norm(nn.Conv1d(4, 5, 3, bias=False), dim=2), ["AdamW undecayed", "Muon"]),
        (lambda: parametrizations.weight_norm(nn.Embedding(4, 5)), ["AdamW undecayed", "AdamW"]),
        (lambda: parametrizations.spectral_norm(nn.Conv1d(4, 5, 3, bias=False)), ["Muon"]),
    ],
)
def test_a_layer_between_others(make, expected):
    model = nn.Sequential(nn.Linear(4, 4), make(), nn.Linear(4, 4))
    before = copy.deepcopy(model.state_dict())
    found = assignment(create_optimizer(model, "muon"))
    assert [found[f"1.{name}"] for name, _ in model[1].named_parameters()] == expected
    assert_same_bits(model.state_dict(), before)  # reading a spectral norm's `weight` would advance its iteration


def test_a_declared_output_layer_wins_over_the_last_layer_also_inside_another_module():
    inner = module(first=nn.Linear(4, 4, False), second=nn.Linear(4, 4, False))
    inner.get_output_embeddings = lambda: inner.first
    found = assignment(create_optimizer(module(net=inner), "muon"))
    assert found == {"net.first.weight": "AdamW", "net.second.weight": "Muon"}


def test_a_linear_layer_that_is_tied_to_an_embedding_goes_with_it():
    model = module(a=nn.Linear(4, 9, False), b=nn.Embedding(9, 4), c=(4, 4), d=nn.Conv2d(2, 2, 2, bias=False))
    model.a.weight = model.b.weight
    assert assignment(create_optimizer(model, "muon")) == {"a.weight": "AdamW", "c": "Muon", "d.weight": "Muon"}


def test_neither_a_lone_layer_nor_the_end_of_a_repeated_block_is_an_output_layer():
    blocks = nn.ModuleList(module(up=nn.Linear(4, 8, False), down=nn.Linear(8, 4, False)) for _ in range(2))
    for model in (blocks, nn.Linear(4, 4, False)):
        optimizer = create_optimizer(model, "muon", fallback={"lr": 0.1}, max_grad_norm=1.0)
        assert type(optimizer) is Muon and optimizer.max_grad_norm == 1.0


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, checkpoint_wrapper])
def test_wrappers_change_neither_names_nor_no_weight_decay(wrap):
    model = network()
    model.no_weight_decay = lambda: {"proj", "hidden", "*_head.w*", "absent"}
    model.conv.no_weight_decay = lambda: ["bias"]
    model.experts = wrap(model.experts)
    exempt = {"proj": "AdamW undecayed", "hidden.weight": "AdamW undecayed", "lm_head.weight": "Muon undecayed"}
    expected = UNDER_MUON | exempt | {"conv.bias": "Muon undecayed each"}
    assert assignment(create_optimizer(wrap(model), "muon")) == expected


def test_a_pattern_may_have_a_wrappers_prefix():
    optimizer = create_optimizer(nn.DataParallel(network()), "muon", overrides={"module.lm_head.weight": {"chunks": 3}})
    assert assignment(optimizer)["lm_head.weight"] == "Muon 3"


def test_frozen_parameters_are_left_out_and_still_show_where_the_model_ends():
    model = network()
    model.norm.requires_grad_(False)
    model.quantised = nn.Parameter(torch.zeros(4, dtype=torch.int8), requires_grad=False)
    assert assignment(create_optimizer(model, "muon")) == {k: v for k, v in UNDER_MUON.items() if k != "norm.weight"}
    with pytest.raises(ValueError, match=r"'norm\.\*' matches only frozen"):
        create_optimizer(model, "muon", overrides={"norm.*": {"lr": 0.1}})
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        create_optimizer(model.requires_grad_(False), "muon")


def test_the_fallback_inherits_weight_decay_and_options_and_nothing_else():
    arguments = {"lr": 0.5, "eps": 0.1, "weight_decay": 0.3, "maximize": True, "rounding_seed": 4, "chunks": 1}
    model = network()
    optimizer = create_optimizer(model, "muon", backend="eager", fallback={"rounding_seed": 5}, **arguments)
    inherited = {"weight_decay": 0.3, "maximize": True, "rounding_seed": 5}
    assert optimizer.optimizers[1].defaults == AdamW([torch.ones(1)]).defaults | inherited
    assert assignment(optimizer)["conv.bias"] == "Muon 1"  # chunks for the whole optimizer are the user's choice
    feed(model, optimizer, range(1))
    assert [member.backends_used for member in optimizer.optimizers] == [{"eager"}] * 2


def test_overrides_win_in_order_and_reach_the_optimizer_that_has_the_key():
    overrides = {
        "lm_head.*": {"lr": 0.5, "momentum": 0.5, "betas": (0.1, 0.2), "label": "mine"},
        "*.bias": {"lr": 0.25, "weight_decay": 0.125},
        "experts.*": {"fallback": True},
        "norm.*": {"fallback": False},
    }
    optimizer = create_optimizer(network(), "muon", overrides=overrides)
    moved = {"experts.weight": "AdamW", "norm.weight": "Muon", "lm_head.bias": "AdamW"}
    assert assignment(optimizer) == UNDER_MUON | moved
    weight, bias = group_of(optimizer, "lm_head.weight"), group_of(optimizer, "lm_head.bias")
    assert [weight.get(key) for key in ("lr", "momentum", "betas", "label")] == [0.5, 0.5, None, "mine"]
    assert [bias.get(key) for key in ("lr", "momentum", "betas", "label")] == [0.25, None, (0.1, 0.2), "mine"]
    assert not any("fallback" in group for group in optimizer.param_groups)


def test_a_rule_that_takes_everything_has_a_fallback_only_by_an_override():
    with pytest.raises(ValueError, match="fallback would have no effect, since Lion takes all"):
        create_optimizer(network(), "lion", fallback={"lr": 0.1})
    optimizer = create_optimizer(network(), "lion", fallback={"lr": 0.1}, overrides={"hidden.*": {"fallback": True}})
    assert [type(member) for member in optimizer.optimizers] == [Lion, AdamW]
    assert optimizer.optimizers[1].param_groups[0]["param_names"] == ["hidden.weight"]


def test_a_rule_that_gets_nothing_is_refused_until_the_fallback_is_asked_for():
    with pytest.raises(ValueError, match=r"Muon would get none of the parameters.*fallback=\{\}"):
        create_optimizer(nn.Embedding(4, 4), "muon")
    optimizer = create_optimizer(nn.Embedding(4, 4), "muon", lr=1e-5, max_grad_norm=2.0, fallback={})
    assert (type(optimizer), optimizer.max_grad_norm, optimizer.defaults["lr"]) == (AdamW, 2.0, 1e-5)


@rule
def Unrated(p: Matrix, g, *, length=0.1):  # noqa: N802
    assert p.ndim >= 2
    p = p - length * g / norm(g)


@pytest.mark.parametrize(
    ("given", "arguments", "rate"),
    [
        ("muon", {"lr": 3e-5}, 3e-5),
        ("muon", {"lr": 0.02}, 1e-3),
        ("muon", {"lr": 3e-5, "fallback": {"lr": 0.5}}, 0.5),
        ("muon", {"lr": 3e-5, "overrides": {"*": {"lr": 0.5}}}, 0.5),
        ("muon", {"lr": 3e-5, "overrides": {"conv.*": {"lr": 0.5}}}, 3e-5),
        ("muon", {"overrides": {name: {"lr": 3e-5} for name in ("conv.*", "experts.*", "lm_head.*")}}, 3e-5),
        ("muon", {"lr": 0.02, "fallback": {"rule": "lion"}}, 1e-4),
        ("muon", {"lr": 3e-5, "fallback": {"rule": "lion"}}, 3e-5),
        ("muon", {"lr": 3e-5, "fallback": {"rule": "prodigy"}}, 1.0),
        ("muon", {"lr": 3e-5, "fallback": {"rule": "DAdaptAdam"}}, 1.0),
        ("prodigy", {"overrides": {"hidden.*": {"fallback": True}}}, 1e-3),
        (Unrated, {}, 1e-3),
    ],
)
def test_the_fallback_is_no_faster_than_the_rule_by_default(given, arguments, rate):
    assert group_of(create_optimizer(network(), given, **arguments), "hidden.weight")["lr"] == rate


def test_a_tensor_rate_gives_the_fallback_a_tensor_of_its_own():
    rate = torch.tensor(2**-16)
    inherited = group_of(create_optimizer(network(), "muon", lr=rate), "hidden.weight")["lr"]
    rate.zero_()
    assert torch.equal(inherited, torch.tensor(2**-16))


@pytest.mark.parametrize("given", ["muon", "adamw"])
@pytest.mark.parametrize("arguments", [{}, {"lr": 0.1}, {"weight_decay": 0.1}])
def test_the_trainers_factory_asks_for_the_rate_and_the_decay(given, arguments):
    missing = " and ".join(name for name in ("lr", "weight_decay") if name not in arguments)
    with pytest.raises(ValueError, match=f"needs {missing} in its dict"):
        TrainerFactory()(network(), rule=given, **arguments)


def test_the_trainers_factory_asks_for_nothing_that_the_rule_lacks():
    assert TrainerFactory()(network(), rule=Normalised, lr=0.5).defaults["lr"] == 0.5


@pytest.mark.parametrize(
    ("make", "arguments", "expected"),
    [
        (lambda: Averaged(Muon), {"average_decay": 0.5}, {"optdsl": "Averaged(AdamW)/1", "average_decay": 0.5}),
        (lambda: Averaged(Muon), {"fallback": {"rule": "lion"}}, {"optdsl": "Averaged(Lion)/1"}),
        (lambda: Monitored(Averaged(Muon)), {"average_decay": 0.5}, {"average_decay": 0.5, "betas": (0.9, 0.999)}),
        (
            lambda: ScheduleFree(Muon),
            {"momentum": 0.0, "nesterov": False, "interpolation": 0.8, "weight_decay_at_y": 0.1},
            {"interpolation": 0.8, "weight_decay_at_y": 0.0, "betas": (0.0, 0.999)},
        ),
    ],
)
def test_a_modifier_with_modes_reaches_the_whole_model(make, arguments, expected):
    model = network()
    optimizer = create_optimizer(model, make(), backend="eager", **arguments)
    assert {key: group_of(optimizer, "lm_head.bias")[key] for key in expected} == expected
    feed(model, optimizer, range(3))
    trained = copy.deepcopy(list(model.parameters()))
    optimizer.eval()
    assert not any(map(torch.equal, model.parameters(), trained))


def test_modes_that_cannot_be_passed_on_are_refused():
    moved = {"hidden.*": {"fallback": True}}
    with pytest.raises(ValueError, match=r"AdamWScheduleFree.eval\(\) would not reach .* go to AdamW"):
        create_optimizer(network(), "adamwschedulefree", overrides=moved)
    create_optimizer(network(), "adamwschedulefree", overrides=moved, fallback={"rule": "sgdschedulefree", "lr": 1})


def mlp(*widths):
    return nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths)))


def trunk(count=2):
    return nn.ModuleList(mlp(6, 24, 6) for _ in range(count))


@pytest.mark.parametrize(
    ("make", "heads"),
    [
        (lambda: module(a=nn.Embedding(18, 6), b=nn.Linear(6, 18, False), c=trunk()), {"b"}),
        (lambda: module(a=nn.Linear(6, 5, False), b=trunk(1)), {"a"}),
        (lambda: module(a=mlp(6, 6, 5), b=mlp(6, 6, 1), c=trunk()), {"a.1", "b.1"}),
        (lambda: module(a=nn.Linear(7, 5, False), b=nn.Linear(3, 7, False), c=nn.Linear(7, 7, False)), {"a"}),
        (lambda: module(a=trunk(), b=mlp(6, 8, 3), c=mlp(6, 8, 3)), {"b.1", "c.1"}),
        (lambda: module(a=trunk(), b=nn.Linear(6, 5, False), c=nn.LayerNorm(6)), {"b"}),
        (lambda: module(a=nn.Linear(6, 18, False), b=nn.Linear(5, 6, False), c=trunk()), set()),
        (lambda: nn.Sequential(*trunk()), set()),
        (lambda: nn.ModuleDict(dict(zip("ab", trunk(), strict=True))), set()),
        (lambda: module(**dict(zip("ab", trunk(), strict=True))), set()),
        (lambda: nn.Sequential(mlp(6, 24, 6), mlp(6, 24, 5)), {"1.1"}),
        (lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.Conv2d(6, 2, 1)), {"1"}),
    ],
)
def test_the_structure_shows_the_output_layers(make, heads):
    model = make()
    found = assignment(create_optimizer(model, "muon"))
    layers = (name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    assert {name for name in layers if found[f"{name}.weight"] == "AdamW"} == heads


def test_a_classifier_may_be_declared_as_timm_does():
    model = module(a=nn.Linear(4, 4, False), b=nn.Linear(4, 4, False))
    model.get_classifier = lambda: model.a
    assert assignment(create_optimizer(model, "muon")) == {"a.weight": "AdamW", "b.weight": "Muon"}


def test_torchs_fused_projections_are_cut_for_a_matrix_rule():
    model = module(a=nn.MultiheadAttention(4, 2), b=nn.LSTM(4, 6, bidirectional=True, proj_size=4), c=nn.GRUCell(4, 5))
    found = assignment(create_optimizer(model, "muon"))
    names = ("a.in_proj_weight", "b.weight_ih_l0", "b.weight_hh_l0_reverse", "b.weight_hr_l0", "c.weight_hh")
    assert [found[name] for name in names] == ["Muon 3", "Muon 4", "Muon 4", "Muon", "Muon 3"]
    assert not any("chunks" in group for group in create_optimizer(model, "lamb").param_groups)


@pytest.mark.parametrize("name", ["galore", "apollo", "galoreadafactor"])
def test_a_low_rank_rule_does_not_project_embeddings_or_the_output_layer(name):
    optimizer = create_optimizer(network(), name, rank=2, overrides={"proj": {"rank": 3}})
    names = ("hidden.weight", "norm.weight", "lm_head.weight", "proj")
    assert [group_of(optimizer, name)["rank"] for name in names] == [None, None, 2, 3]


def test_adam_mini_takes_the_steps_of_its_authors_package():
    def make():
        torch.manual_seed(0)
        layers = {"embed": nn.Embedding(9, 4), "mlp": nn.Linear(4, 6), "norm": nn.LayerNorm(6)}
        return module(**layers, lm_head=nn.Linear(6, 9)).double()

    ours, theirs = make(), make()
    authors = pytest.importorskip("adam_mini").Adam_mini(theirs.named_parameters(), weight_decay=0.1, verbose=False)
    for model, optimizer in ((ours, create_optimizer(ours, "adammini", weight_decay=0.1)), (theirs, authors)):
        for _ in range(3):
            model.lm_head(model.norm(model.mlp(model.embed(torch.arange(5))))).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_blocks_do_not_cut_the_norms_of_a_modifier_in_hidden_layers():
    found = assignment(create_optimizer(network(), OrthoGrad(AdamMini), weight_decay=0.1))
    names = ("hidden.weight", "lm_head.weight", "lm_head.bias")
    assert [found[name].split()[1:] for name in names] == [["each"], [], ["undecayed"]]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"rule": "moun"}, ValueError, "no rule 'moun': did you mean 'Muon'"),
        ({"rule": "adam_w"}, ValueError, "did you mean 'AdamW'"),
        ({"rule": "xyz"}, ValueError, "no rule 'xyz': the catalogue has .*Lion"),
        ({"rule": torch.optim.Muon}, TypeError, r"not torch\.optim.*Muon"),
        ({"model": network().parameters()}, TypeError, "must be a torch.nn.Module.* not generator"),
        ({"model": nn.LazyLinear(3)}, ValueError, "'weight' has no shape yet"),
        ({"lr": "1e-3"}, ValueError, "Muon: .*lr"),
        ({"momentun": 0.9}, TypeError, "did you mean 'momentum'"),
        ({"fallback": "adamw"}, TypeError, "fallback must be a dict"),
        ({"model": nn.Linear(2, 2, False), "fallback": {"bettas": 1}}, TypeError, "AdamW has no argument 'bettas'"),
        ({"overrides": {"*.qkv.weight": {}}}, ValueError, r"'\*\.qkv\.weight' matches no parameter"),
        ({"overrides": {"lm_head": {}}}, ValueError, r"did you mean 'lm_head\.\*'"),
        ({"overrides": {"lm_haed.weight": {}}}, ValueError, "nearest name is 'lm_head.weight'"),
        ({"overrides": {"chunks": 3}}, TypeError, "must map patterns to dicts"),
        ({"overrides": {"*": {"params": []}}}, ValueError, "cannot set 'params'"),
        ({"overrides": {"*": {"fallback": "no"}}}, ValueError, "must be True or False"),
        ({"overrides": {"proj": {"momentum": 0.9}}}, ValueError, "'proj' go to AdamW, which has no 'momentum'"),
        ({"overrides": {"lm_head.weight": {"chunks": 5}}}, ValueError, "'lm_head.weight'.* does not divide"),
        ({"overrides": {"*": {"fallback": False}}}, ValueError, "Muon: .*'lm_head.bias'"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        create_optimizer(**{"model": network(), "rule": "muon"} | arguments)


@pytest.mark.parametrize("name", ["muon", "lamb"])
def test_explain_has_every_parameter_under_its_rule_and_group_also_in_a_copy(name):
    model = network()
    optimizer = pickle.loads(pickle.dumps(create_optimizer(model, name, weight_decay=0.5, backend="eager")))
    shown = {}
    for line in optimizer.explain().splitlines():
        if not line.startswith(" "):
            rule_name = line.partition(",")[0]
        elif line.startswith("  group"):
            keys = line
        elif line.startswith("    ") and line.endswith(")"):
            shown[line.strip()] = (rule_name, "weight_decay=0.0" in keys, "chunks='each'" in keys)
    assert shown == {
        f"{key} {tuple(model.get_parameter(key).shape)}": (words.split()[0], "undecayed" in words, "each" in words)
        for key, words in assignment(optimizer).items()
    }


def test_explain_joins_layers_that_are_alike():
    model = module(layers=nn.ModuleList(nn.Linear(4, 5 if index == 3 else 4, False) for index in range(12)))
    text = create_optimizer(model, "lion", backend="eager").explain()
    assert "    layers.{0-2,4-11}.weight (4, 4)\n    layers.3.weight (5, 4)\n" in text


def test_combined_explains_wrapped_and_foreign_members():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    text = Combined(Lookahead(Lion([first], backend="eager")), torch.optim.SGD([second]), max_grad_norm=2).explain()
    assert [line for line in text.splitlines() if not line.startswith(" ")] == [
        "Combined, with max_grad_norm=2.0 over:",
        "Lion, once it has gradients:",
        "SGD, which runs its own code",
    ]


@pytest.mark.parametrize("name", ["normuon", "lamb"])
def test_it_resumes_under_a_scheduler_bit_for_bit(name):
    def start():
        model = network()
        optimizer = create_optimizer(model, name, weight_decay=0.1)
        rates = [group["lr"] for group in optimizer.param_groups]
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=8)

    whole, resumed, file = start(), start(), io.BytesIO()
    feed(*whole[:2], range(3), whole[2])
    torch.save([part.state_dict() for part in whole], file)
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    for model, optimizer, scheduler in (whole, resumed):
        feed(model, optimizer, range(3, 6), scheduler)
    assert_same_bits(*([part.state_dict() for part in run[:2]] for run in (resumed, whole)))
