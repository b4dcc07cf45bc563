"""Steps in forked processes. test_cache.py runs it on its own, since pytest's process has threads and kernels."""

import multiprocessing

import torch

from optdsl.optim import Lion
from tests.runtime.helpers import assert_a_correct_step, make_params

PATIENCE = 400  # seconds, after which a process counts as hung


def step_together(barrier):
    optimizer = Lion(make_params())
    barrier.wait(PATIENCE)
    assert_a_correct_step(optimizer, {"c"})


def start_together(count):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    processes = [context.Process(target=step_together, args=(barrier,), daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
    print(sum(process.exitcode == 0 for process in processes), "processes stepped")


def fork_a_worker_after_a_threaded_step():
    torch.set_num_threads(2)
    optimizer = Lion(make_params([(1 << 20,)]))
    assert_a_correct_step(optimizer, {"c"})

    def step_in_worker(batch):
        torch.set_num_threads(2)  # DataLoader's own setting of 1 would hide a wait for the parent's threads
        optimizer.step()
        return optimizer.backends_used

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": PATIENCE}
    assert list(torch.utils.data.DataLoader([0], collate_fn=step_in_worker, **options)) == [{"c"}]
    print("a worker stepped")


if __name__ == "__main__":
    Lion(make_params(), backend="eager").step()  # so that the children need import nothing
    start_together(6)
    fork_a_worker_after_a_threaded_step()
