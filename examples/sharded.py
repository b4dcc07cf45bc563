"""Train a small model of text with Muon and AdamW under FSDP2, and resume it on any number of processes.

torchrun --standalone --nproc-per-node 2 examples/sharded.py --steps 20 --checkpoint sharded_run
torchrun --standalone --nproc-per-node 3 examples/sharded.py --steps 40 --checkpoint sharded_run
python examples/sharded.py --steps 60 --checkpoint sharded_run

It uses a GPU for each process if there are enough, and otherwise the CPU.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optdsl.optim import AdamW, Combined, Muon

CONTEXT, WIDTH = 8, 96  # bytes that a prediction sees, and the size of a hidden layer
BATCH_SIZE = 240  # over all processes; it divides evenly among 1 to 6 of them, and 8
TEXT = torch.frombuffer(bytearray("\n".join(topics.values()), "utf-8"), dtype=torch.uint8)  # Python's reference


def join_ranks() -> torch.device:
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if has_gpus else "gloo")
    return device


def build(device: torch.device) -> tuple[nn.Module, Combined]:
    torch.manual_seed(0)
    hidden = [nn.Sequential(nn.Linear(width, WIDTH), nn.GELU()) for width in (CONTEXT * 16, WIDTH)]
    model = nn.Sequential(nn.Embedding(256, 16), nn.Flatten(), *hidden, nn.Linear(WIDTH, 256)).to(device)
    if dist.is_initialized():
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*hidden, model):
            fully_shard(module, mesh=mesh)
    # After `fully_shard`, which replaces the parameters.
    matrices = [layer[0].weight for layer in hidden]
    rest = [param for param in model.parameters() if not any(param is matrix for matrix in matrices)]
    return model, Combined(Muon(matrices, lr=0.02), AdamW(rest, lr=0.01), max_grad_norm=1.0)


def batch(step: int) -> Tensor:
    """This rank's share of a batch that depends only on the step."""
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH_SIZE,), generator=torch.Generator().manual_seed(step))
    if dist.is_initialized():
        starts = starts.tensor_split(dist.get_world_size())[dist.get_rank()]
    return TEXT.unfold(0, CONTEXT + 1, 1)[starts].long()


def checkpoint(model: nn.Module, optimizer: Combined, steps: int) -> dict[str, Any]:
    weights, state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": state, "steps": steps}


def main(argv: list[str] | None = None) -> dict[int, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="in all, with those of the checkpoint")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it holds a run, and to save to")
    options = parser.parse_args(argv)
    device = join_ranks()
    model, optimizer = build(device)

    done, losses = 0, {}
    if options.checkpoint and (options.checkpoint / ".metadata").exists():
        saved = checkpoint(model, optimizer, 0)
        dcp.load(saved, checkpoint_id=options.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["steps"]

    for step in range(done + 1, options.steps + 1):
        windows = batch(step).to(device)
        loss = nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.is_initialized():
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        losses[step] = loss.item()
        if step % 5 == 0 and (not dist.is_initialized() or dist.get_rank() == 0):
            backends = sorted(set().union(*(member.backends_used for member in optimizer.optimizers)))
            print(f"step {step}: loss {losses[step]:.4f}, on {', '.join(backends)}")

    if options.checkpoint and losses:
        dcp.save(checkpoint(model, optimizer, options.steps), checkpoint_id=options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()
    return losses


if __name__ == "__main__":
    main()
