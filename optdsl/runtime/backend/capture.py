"""CUDA graphs. While one is being captured, work is recorded and not run, and the host can read no result."""

import torch


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device | None = None) -> bool:
    """Whether a graph is being captured on `device`, or else on the current one."""
    if device is None:
        return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def needs_warm_up(rule_name: str) -> RuntimeError:
    return RuntimeError(
        f"{rule_name}: take one ordinary step, with gradients for the same parameters, "
        "before capturing a step in a CUDA graph"
    )
