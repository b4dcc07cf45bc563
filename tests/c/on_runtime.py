"""Steps where torch is bound to the OpenMP runtime that is named. test_threads.py runs it on its own."""

import ctypes
import os
import sys
import threading
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p

import torch

from optdsl.optim import Lion
from optdsl.runtime.c import torch_library
from tests.runtime.helpers import assert_a_correct_step, make_params

Part = CFUNCTYPE(None, c_int64, c_int64, c_void_p)
ParallelFor = CFUNCTYPE(c_int32, c_int64, c_int64, c_int64, Part, c_void_p)

runtime, parallel_for, teams = ctypes.CDLL(sys.argv[1]), ParallelFor(torch_library.parallel_entry()), {}


@ParallelFor
def noting_teams(begin, end, grain, part, job):
    def note(*arguments):
        teams[threading.get_native_id()] = runtime.omp_get_num_threads()  # 1 in a team of any other runtime
        part(*arguments)

    return parallel_for(begin, end, grain, Part(note), job)


torch.set_num_threads(2)
torch.ones(1 << 20).exp()
torchs_threads = set(map(int, os.listdir("/proc/self/task")))
torch_library.parallel_entry = lambda: ctypes.cast(noting_teams, c_void_p).value
for shapes in ([(1 << 20,)], [(1024,)] * 200):
    teams.clear()
    assert_a_correct_step(Lion(make_params(shapes)), {"c"})
    assert list(teams.values()) == [2, 2] and teams.keys() <= torchs_threads, teams
