"""A package that another version built is compiled from the specs that it carries, and keeps all that it offered."""

import importlib
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import optdsl_generated
import optdsl_wrappers
import pytest
import torch

from optdsl.fingerprint import SOURCES, compiler_version
from optdsl.interface import MARK
from optdsl.optim import Cautious
from tests.compiler.test_layers import among, modules_after
from tests.compiler.test_output import contents
from tests.support.same_bits import assert_same_bits
from tests.support.spec_text import build, stepped, write

OPTDSL = Path(__file__).parents[2] / "optdsl"
SPEC = '''
from optdsl.optim import Graft
import other

@rule
def Heavy(p, g, m, *, lr=0.5, beta=0.5, weight_decay=0.0):
    """Momentum."""
    m = beta * m + g
    p = p - lr * (m + weight_decay * p)

@Heavy.method
def forget(p, m):
    m = 0

Both = Graft(Heavy, other.Heavy)
'''
OTHER = "@rule\ndef Heavy(p, g, *, lr=0.5, weight_decay=0.0):\n    p = p - lr * (sign(g) + weight_decay * p)\n"
TRAINING = "import torch, mine\np = torch.zeros(2)\np.grad = torch.ones(2)\nmine.Heavy([p]).step()\nassert p[0] == -0.5"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specs")
    write(folder, OTHER, "other.py")
    (folder / "spec.followed.toml").write_text('[Heavy]\nsettings.momentum = {same_as = "beta"}')
    return build([write(folder, SPEC)], folder / "mine")


@pytest.fixture
def package(original, tmp_path, monkeypatch):
    """The folder of the package `mine`, which is current and has not been imported."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    yield shutil.copytree(original, tmp_path / "mine")
    forget_modules()


def forget_modules():
    for name in among(list(sys.modules), ["mine"]):
        del sys.modules[name]
    importlib.invalidate_caches()


def imported():
    forget_modules()
    return importlib.import_module("mine")


def make_stale(package):
    """None of its generated code can run."""
    index = package / "__init__.py"
    index.write_text(index.read_text().replace(compiler_version(), "99.0"))
    for file in (*package.glob("*/*.py"), *package.glob("*/*.c")):
        file.write_text(f"# {MARK}\nnot for this version")
    return package


@pytest.mark.parametrize("backend", ["eager", "c", "triton"])
@pytest.mark.parametrize("name", ["Heavy", "Both"])
def test_a_rule_steps_and_saves_as_it_did(package, name, backend):
    if backend == "triton":
        pytest.importorskip("triton")

    def run():
        cls = getattr(imported(), name)
        param = torch.ones(3, device="cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
        param.grad, optimizer = param * 2, cls([param], backend=backend)
        optimizer.step()
        return (cls.__module__, cls.__qualname__, cls._rule.name), [param, optimizer.state_dict()]

    names, results = run()
    make_stale(package)
    stale_names, stale_results = run()
    assert stale_names == names
    assert_same_bits(stale_results, results)


def test_pickles_move_both_ways(package, original):
    saved = pickle.dumps(stepped(imported().Heavy, [0], [1]))
    make_stale(package)
    forget_modules()
    param, optimizer = pickle.loads(saved)
    assert type(optimizer) is sys.modules["mine"].Heavy
    param.grad = torch.ones_like(param)
    optimizer.step()
    saved = pickle.dumps((param, optimizer))
    shutil.copytree(original, package, dirs_exist_ok=True)
    forget_modules()
    param, optimizer = pickle.loads(saved)
    assert param.item() == -1.25 and Path(sys.modules["mine.heavy"].__file__).is_relative_to(package)


def test_subclasses_methods_followed_data_and_modifiers(package):
    (make_stale(package) / "heavy" / "notes.py").write_text("MINE = True")
    from mine import Both, Heavy
    from mine.heavy.notes import MINE

    class Subclass(Heavy):
        pass

    param, optimizer = stepped(Subclass, [0], [1], momentum=0.25)
    optimizer.forget()
    assert optimizer.defaults["beta"] == 0.25 and optimizer.state[param]["m"].item() == 0
    assert MINE and Heavy.__doc__ == "Momentum." and Heavy._repr_latex_()
    assert Both([param], momentum=0.25).defaults["beta"] == 0.25
    assert stepped(Cautious(Heavy), [0], [1], momentum=0.25)[0].item() == -0.5


def test_only_the_rules_that_are_used_are_compiled_and_a_fault_names_the_cure(package):
    (make_stale(package) / "both" / "spec.txt").unlink()
    mine = imported()
    assert mine.Heavy
    with pytest.raises(ImportError, match=r"(?s)cannot compile its rule Both: run `optdsl build`.*spec\.txt"):
        mine.Both  # noqa: B018


def test_processes_share_a_package_and_write_nothing_into_it(package):
    before = contents(make_stale(package))
    processes = [subprocess.Popen([sys.executable, "-B", "-c", TRAINING]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert contents(package) == before


def test_a_current_package_reads_nothing_of_the_compiler(package):
    assert set(among(modules_after("import mine"), ["optdsl", "torch"])) == {"optdsl", "optdsl.loader"}


def test_all_that_a_package_needs_of_any_version(package):
    """Released packages hold this call and these files: change nothing."""
    shutil.rmtree(package)
    (package / "a").mkdir(parents=True)
    index = 'from optdsl.loader import register_package\nregister_package(__name__, "0.3.0+0", {"A": "a"})'
    (package / "__init__.py").write_text(index)
    (package / "a" / "spec.followed.toml").write_text('["B"]\nsettings."rate" = {same_as = ["lr"]}')
    (package / "a" / "spec.txt").write_text(
        "# Generated by optdsl.\n# Title: Twice(B)\n\nfrom optdsl.lang import modifier, rule\n"
        "@rule\ndef B(p, g, *, lr=1.0):\n    p = p - lr * g\n"
        "@modifier\ndef Twice_(p, g, base):\n    p = p + 2 * base(p, g)\nComposed = Twice_(B)\n"
    )
    param, optimizer = stepped(importlib.import_module("mine.a").A, [0], [1], rate=2.0)
    assert param.item() == -4 and optimizer.state_dict()["param_groups"][0]["optdsl"] == "Twice(B)/1"


@pytest.mark.parametrize("interface", ["v1", "v2"])
def test_a_package_of_the_first_releases_says_to_build_it_and_can_be_built_over(package, original, interface):
    index, rule = package / "__init__.py", package / "heavy" / "__init__.py"
    index.write_text(re.sub(r".*(register_package|_BUILT_BY).*", "", index.read_text()))
    rule.write_text(rule.read_text().replace("import exports", f"import {interface}"))
    with pytest.raises(ImportError, match="run `optdsl build`"):
        imported().Heavy  # noqa: B018
    build([original.parent / "spec.py"], package)
    assert stepped(imported().Heavy, [0], [1])[0].item() == -0.5


def test_the_committed_packages_record_this_compiler():
    assert {optdsl_generated._BUILT_BY, optdsl_wrappers._BUILT_BY} == {compiler_version()}, "run `make generated`"


def test_the_version_covers_every_module_that_a_package_is_printed_by():
    code = "import optdsl.codegen.package.printer, optdsl.compiler.frontend.parse, optdsl.build.followed"
    modules = among(modules_after(code), ["optdsl"])
    covered = among(modules, [f"optdsl.{source.removesuffix('.py').replace('/', '.')}" for source in SOURCES])
    assert set(modules) - set(covered) == {"optdsl", "optdsl.build", "optdsl.fingerprint"}


@pytest.mark.parametrize(
    ("file", "edit", "counts"),
    [
        ("interface.py", (b"= 0, 2", b"= 1, 2"), True),
        ("codegen/c/templates/method.c.j2", (b"#include", b"# include"), True),
        ("compiler/driver.py", (b"\n", b"\r\n"), False),
        ("runtime/optimizer.py", (b"class", b"class "), False),
    ],
)
def test_what_changes_the_version(tmp_path, file, edit, counts):
    root = shutil.copytree(OPTDSL, tmp_path / "optdsl", ignore=shutil.ignore_patterns("__pycache__"))
    (root / file).write_bytes((root / file).read_bytes().replace(*edit))
    assert (compiler_version(root) != compiler_version()) == counts
