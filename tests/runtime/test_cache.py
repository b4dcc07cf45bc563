"""Whatever state the kernel cache and the compiler are in, a step is correct."""

import errno
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from optdsl.optim import Lion
from optdsl.runtime.c import cache, cpus, toolchain
from tests.runtime.helpers import assert_a_correct_step, make_params

pytestmark = pytest.mark.filterwarnings("error")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return shlex.quote(str(path))


class Home:
    """An empty cache, and the real compiler behind a script that counts its runs."""

    def __init__(self, folder, monkeypatch):
        self.root, self.kernels, self._log = folder / "my cache", folder / "my cache" / "kernels", folder / "log"
        self._log.touch()
        compiler = shlex.join(toolchain.find_compilers()[0].command)
        body = f'echo >> {shlex.quote(str(self._log))}\nexec {compiler} "$@" -O0'  # what is cached does not matter here
        monkeypatch.setenv("CC", script(folder / "counting cc", body))
        monkeypatch.setenv("OPTDSL_CACHE_DIR", str(self.root))

    @property
    def compilations(self):
        return len(self._log.read_text())

    @property
    def files(self):
        return sorted(self.kernels.iterdir())


@pytest.fixture
def home(tmp_path, monkeypatch, restart):
    return Home(tmp_path, monkeypatch)


def step(backends=frozenset({"c"})):
    assert_a_correct_step(Lion(make_params()), backends)


def test_a_kernel_is_compiled_once(home, restart):
    step()
    restart()
    step()
    assert home.compilations == len(home.files) == 1


def test_new_numbers_and_shapes_compile_nothing(home):
    optimizer = Lion(make_params())
    for step_number in range(5):
        optimizer.param_groups[0].update(lr=0.1 * step_number, betas=(0.1 * step_number, 0.9))
        optimizer.step()
    assert_a_correct_step(Lion(make_params([(3, 2, 4), ()]), lr=0.5, maximize=False), {"c"})
    assert home.compilations == 1


def test_the_cache_is_private(home):
    previous = os.umask(0)
    try:
        step()
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home.root, home.kernels, *home.files)] == [
        0o700,
        0o700,
        0o600,
    ]


@pytest.mark.parametrize("opened", ["root", "kernels", "file", "owner"])
def test_nothing_is_loaded_that_another_user_could_have_written(home, restart, monkeypatch, opened):
    step()
    if opened == "owner":
        if os.getuid() == 0:
            os.chown(home.kernels, 1, -1)
        monkeypatch.setattr(os, "getuid", lambda: home.kernels.stat().st_uid + 1)
    else:
        {"root": home.root, "kernels": home.kernels, "file": home.files[0]}[opened].chmod(0o777)
    restart()
    step()
    assert home.compilations == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:4096] + bytes(64) + data[4160:]],
    ids=["empty", "cut off", "overwritten"],
)
def test_a_damaged_kernel_is_replaced(home, restart, damage):
    step()
    (path,) = home.files
    data = path.read_bytes()
    path.unlink()  # this process has the old file mapped
    path.write_bytes(damage(data))
    path.chmod(0o600)
    for _ in range(2):
        restart()
        step()
    assert home.compilations == 2


def test_a_folder_in_a_kernels_place(home, restart):
    step()
    (path,) = home.files
    path.unlink()
    path.mkdir()
    restart()
    step()
    assert home.files == [path]


def test_a_file_in_the_caches_place(home):
    home.root.write_text("mine")
    step()
    assert home.root.read_text() == "mine"


def failing_with(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


# File modes do not bind root, so the errors are raised where the system would raise them.
def test_a_read_only_cache_is_read_and_not_needed(home, restart, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkstemp", failing_with(errno.EROFS))
        step()
        assert home.files == []
    restart()
    step()
    monkeypatch.setattr(tempfile, "mkstemp", failing_with(errno.EROFS))
    restart()
    step()
    assert home.compilations == 2


def test_a_full_cache_is_left_clean(home, monkeypatch):
    def open_on_a_full_disk(descriptor, mode):
        os.close(descriptor)
        failing_with(errno.ENOSPC)()

    monkeypatch.setattr(os, "fdopen", open_on_a_full_disk)
    step()
    assert home.files == []


def test_with_nowhere_to_compile_the_step_is_eager(home, monkeypatch):
    monkeypatch.setattr(tempfile, "mkdtemp", failing_with(errno.ENOSPC))
    with pytest.warns(RuntimeWarning, match="No space left"):
        step({"eager"})


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("echo 'cc1: error: out of luck' >&2; exit 1", "failed: cc1: error: out of luck"),
        ("exit 0", "it gave no reason"),
        ('while [ "$1" != -o ]; do shift; done; echo text > "$2"', "could not be written or loaded"),
    ],
    ids=["fails", "writes nothing", "writes no library"],
)
def test_a_broken_compiler(home, tmp_path, monkeypatch, body, reason):
    monkeypatch.setenv("CC", script(tmp_path / "broken", body))
    with pytest.warns(RuntimeWarning, match=reason):
        step({"eager"})


def test_a_compiler_that_cannot_tune_for_this_cpu(home, tmp_path, monkeypatch):
    body = f'case "$*" in *=native*) exit 1;; esac; exec {os.environ["CC"]} "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "plain", body))
    step()


@pytest.mark.parametrize(("variable", "value"), [("PATH", ""), ("CC", "no-such-compiler"), ("CC", "'cc")])
def test_no_compiler_gives_one_warning(home, monkeypatch, variable, value):
    monkeypatch.delenv("CC")
    monkeypatch.setattr(toolchain, "_zig", list)
    monkeypatch.setenv(variable, value)
    optimizer = Lion(make_params())
    with pytest.warns(RuntimeWarning, match="no C compiler") as caught:
        assert_a_correct_step(optimizer, {"eager"})
        optimizer.add_param_group({"params": [param.double().detach().requires_grad_() for param in make_params()]})
        assert "`compiler` extra (pip install ziglang)" in optimizer.explain()
        optimizer.step()
    assert len(caught) == 1


def test_another_cpu_gets_its_own_kernel(home, tmp_path, monkeypatch, restart):
    info = tmp_path / "cpuinfo"
    monkeypatch.setattr(cpus, "_CPU_INFO", info)
    for flags, megahertz, kernels in [("avx2", 2000, 1), ("avx2", 3000, 1), ("avx2 avx512f", 2000, 2)]:
        info.write_text(f"processor\t: 0\nvendor_id\t: Acme\ncpu MHz\t\t: {megahertz}\nflags\t\t: {flags}\n\n")
        restart()
        step()
        assert home.compilations == len(home.files) == kernels


def test_without_cpuinfo_the_key_follows_the_cpu_and_not_the_hosts_name(home, tmp_path, monkeypatch, restart):
    monkeypatch.setattr(cpus, "_CPU_INFO", tmp_path / "absent")
    features = cpus.cpu_features()
    for host, changed, kernels in [("a", {}, 1), ("b", {"num_logical_cores": 77}, 1), ("b", {"cpu_name": "M9"}, 2)]:
        monkeypatch.setattr(platform, "node", lambda host=host: host)
        monkeypatch.setattr(cpus, "cpu_features", lambda changed=changed: features | changed)
        restart()
        step()
        assert home.compilations == len(home.files) == kernels


def test_the_next_compiler_is_tried_if_one_fails(home, tmp_path, monkeypatch):
    script(tmp_path / "cc", "echo 'error: no developer tools were found' >&2; exit 1")
    script(tmp_path / "gcc", f'PATH={shlex.quote(os.environ["PATH"])} exec {os.environ["CC"]} "$@"')
    monkeypatch.delenv("CC")
    monkeypatch.setattr(toolchain, "_zig", list)
    monkeypatch.setenv("PATH", str(tmp_path))
    step()
    assert home.compilations == 1


def test_a_filled_cache_needs_no_compiler(home, monkeypatch, restart):
    step()
    monkeypatch.setenv("CC", "no-such-compiler")
    restart()
    step()


@pytest.mark.skipif(getattr(os, "getuid", lambda: 1)() != 0, reason="needs files of root's")
def test_a_cache_that_root_filled_serves_other_users(home, monkeypatch, restart):
    step()
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    restart()
    step()
    assert home.compilations == 1


def test_a_portable_cache_serves_other_cpus_with_the_best_kernel_that_they_can_run(
    home, tmp_path, monkeypatch, restart
):
    with monkeypatch.context() as building:
        building.setenv("OPTDSL_PORTABLE", "1")
        building.delenv("CC")  # whose -O0 would use no vectors
        step()
    assert len(home.files) == len(cpus.portable())
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpus, "_CPU_INFO", tmp_path / "absent")
    features, load, loaded = cpus.cpu_features(), cache._load_checked, []
    monkeypatch.setattr(cache, "_load_checked", lambda path: loaded.append(path) or load(path))
    for lacking in ({}, {"avx512_vl": False}, {"avx2": False}):
        monkeypatch.setattr(cpus, "cpu_features", lambda lacking=lacking: features | lacking | {"cpu_name": "other"})
        restart()
        step()
    if platform.machine() == "x86_64" and shutil.which("objdump"):
        listings = [subprocess.check_output(["objdump", "-d", path], text=True) for path in loaded]
        assert ["zmm" in listing for listing in listings] == [features["avx512_vl"], False, False]
        assert ["ymm" in listing for listing in listings][1:] == [features["avx2"], False]


def test_a_kernel_for_one_cpu_is_not_loaded_on_another_that_has_no_compiler(home, tmp_path, monkeypatch, restart):
    step()
    (info := tmp_path / "cpuinfo").write_text("flags\t\t: fpu\n")
    monkeypatch.setattr(cpus, "_CPU_INFO", info)
    monkeypatch.setenv("CC", "no-such-compiler")
    restart()
    with pytest.warns(RuntimeWarning, match="the cache lacks this kernel for this CPU"):
        step({"eager"})


def test_where_the_cache_is(tmp_path, monkeypatch):
    monkeypatch.delenv("OPTDSL_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for variable, inside in [("HOME", ".cache/optdsl"), ("XDG_CACHE_HOME", "optdsl"), ("OPTDSL_CACHE_DIR", "")]:
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert cache.cache_folder() == tmp_path / variable / inside / "kernels"


def test_the_cache_may_be_deleted_under_a_running_optimizer(home):
    optimizer = Lion(make_params())
    optimizer.step()
    shutil.rmtree(home.root)
    assert_a_correct_step(optimizer, {"c"})


def test_many_processes_on_an_empty_cache_and_a_forked_worker(home):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "tests.runtime.processes"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["6 processes stepped", "a worker stepped"]
    assert len(home.files) == 2  # the kernel, and the check of tensors
