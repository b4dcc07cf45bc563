"""A build writes the same bytes every time, and touches only the files that a build wrote."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from optdsl.build.output import OutputError, find_changes
from optdsl.build.project import Project, UsageError, compile_specs, read_project
from optdsl.codegen.package.printer import print_package
from optdsl.compiler.diagnostics import SpecError
from tests.properties.random_rules import HELPERS, random_rule
from tests.support.spec_text import build, import_file, stepped, write

ROOT = Path(__file__).parents[2]


def rules(*names, factor=1):
    return "".join(f"@rule\ndef {name}(p, g):\n    p -= {factor} * g\n" for name in names)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_output_depends_on_neither_the_hash_seed_nor_the_folder(tmp_path):
    text = HELPERS + "".join(random_rule(seed, exact=False, name=f"Random{seed}") for seed in range(3))
    for seed in "12":
        (folder := tmp_path / seed).mkdir()
        specs = [write(folder, text), *(ROOT / "specs" / name for name in ("factored.py", "muon.py", "prodigy.py"))]
        command = [sys.executable, "-m", "optdsl", "build", *specs[:: 1 if seed == "1" else -1], "-o", folder / "out"]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": seed})
    assert contents(tmp_path / "1" / "out") == contents(tmp_path / "2" / "out") != {}


def test_a_package_can_be_moved_and_renamed(tmp_path):
    moved = build([write(tmp_path, rules("A"))], tmp_path / "out").rename(tmp_path / "elsewhere")
    assert stepped(import_file(moved / "__init__.py").A, [1], [3], backend="c")[0].item() == -2


def test_stale_files_go_and_the_users_stay(tmp_path):
    out = build(
        [write(tmp_path, rules("Kept", "Gone", "Annotated") + "@Kept.method\ndef f(p): p = 0")], tmp_path / "out"
    )
    build([write(tmp_path, rules("Nested"))], out / "other_package")
    for name in ("notes.py", "kept/notes.txt", "annotated/notes.py"):
        (out / name).write_text("mine")
    theirs = {name: data for name, data in contents(out).items() if "notes" in name or "other_package" in name}
    spec = write(tmp_path, rules("Kept"))
    assert contents(build([spec], out)) == contents(build([spec], tmp_path / "fresh")) | theirs
    assert not (out / "gone").exists()


def test_a_users_copies_of_generated_files_stay(tmp_path):
    out = build([write(tmp_path, rules("A"))], tmp_path / "out")
    shutil.copytree(out / "a", out / "a_tuned")
    for copy in ("a/step_tuned.c", "kernel.c"):
        shutil.copy(out / "a" / "step.c", out / copy)
    before = contents(out)
    assert contents(build([write(tmp_path, rules("A"))], out)) == before


@pytest.mark.parametrize("name", ["__init__.py", "a/step.c", "a"])
def test_a_file_of_the_users_in_the_way_stops_the_build(tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(OutputError, match="was not written by optdsl"):
        build([write(tmp_path, rules("A"))], tmp_path / "out")
    assert contents(tmp_path / "out") == {name: b"mine"}


def test_a_fault_or_a_full_disk_leaves_the_output_as_it_was(tmp_path, monkeypatch):
    out = build([write(tmp_path, rules("A"))], tmp_path / "out")
    before, write_bytes = contents(out), Path.write_bytes
    with pytest.raises(SpecError):
        build([write(tmp_path, rules("A", factor=2) + rules("B", factor="unknown"))], out)

    def fill_up(path, data):
        if "step.c" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OutputError, match="No space left"):
        build([write(tmp_path, rules("A", factor=2))], out)
    assert contents(out) == before


def test_output_that_git_gave_other_line_endings_is_current(tmp_path):
    spec = write(tmp_path, rules("A"))
    out = build([spec], tmp_path / "out")
    for name, data in contents(out).items():
        (out / name).write_bytes(data.replace(b"\n", b"\r\n"))
    assert find_changes(print_package(compile_specs([spec])), out).paths == []


def test_rules_whose_names_differ_in_case_get_folders_of_their_own(tmp_path):
    out = build([write(tmp_path, rules("Sgd") + rules("SGD", factor=2) + rules("sgd", factor=3))], tmp_path / "out")
    package = import_file(out / "__init__.py")
    assert [stepped(getattr(package, name), [0], [-1])[0].item() for name in ("Sgd", "SGD", "sgd")] == [1, 2, 3]


def test_the_settings_of_a_project(tmp_path):
    file = tmp_path / "pyproject.toml"
    assert read_project(file) == Project((Path("specs"),), Path("generated"))
    file.write_text('[tool.optdsl]\nspecs = "a.py"\noutput = "b"', encoding="utf-8-sig")
    assert read_project(file) == Project((Path("a.py"),), Path("b"))
    for wrong in ("[tool.optdsl]\nspec = 'a'", "[tool.optdsl]\noutput = 1", "[tool", "[tool]\noptdsl = 1", "tool = 1"):
        file.write_text(wrong)
        with pytest.raises(UsageError, match=r"pyproject\.toml"):
            read_project(file)
