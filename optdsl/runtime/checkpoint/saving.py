"""Writes an optimizer's groups and state as a state dict."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from optdsl.runtime.distributed import engines
from optdsl.runtime.distributed.collectives import moved_to
from optdsl.runtime.params import dtensor, formats, host_memory, state
from optdsl.runtime.params.describe import describe
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Groups, Rule, States
from optdsl.runtime.rule.hyperparameters import Reader


def _plain(value: Any) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` accepts, as far as it has an equal among them."""
    if isinstance(value, torch.Tensor) or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def save(rule: Rule, groups: Groups, states: States) -> dict[str, Any]:
    with torch.no_grad():
        members = list(describe(rule, rule.step, groups, Reader(rule, rule.step).read(groups)))
    saved_groups = [{key: _plain(value) for key, value in group.items() if key != "params"} for group in groups]
    for group in saved_groups:
        group.update({name: float(group[name]) for name in rule.shared_states})
        if isinstance(group.get("state_dtype"), torch.dtype):  # torch cannot gather a full state dict that has one
            group["state_dtype"] = str(group["state_dtype"])
        if "chunks" not in rule.group_keys and type(group.get("chunks")) is int and group["chunks"] == 1:
            del group["chunks"]  # it only quiets a warning, and a distributed checkpoint would demand the key
        group["params"] = []
    for member in members:
        saved_groups[member.group]["params"].append(member.index)
    saved = {
        member.index: _save_entries(member, states[member.param]) for member in members if states.get(member.param)
    }
    return {"state": host_memory.all_for_saving(saved), "param_groups": saved_groups}


def _save_entries(member: Member, entries: dict[str, Any]) -> dict[str, Any]:
    saved = {key: _plain(value) for key, value in entries.items()}
    if member.sharding:  # neither gloo nor NCCL carries int16, so a remainder could not be gathered as it is
        remainders = {stored.extra_key for stored in member.stored if stored.format.rounding == "kahan"}
        saved |= {key: value.int() for key, value in saved.items() if key in remainders and torch.is_tensor(value)}
        for key in (key for name in member.rule.matrix_states for key in state.keys_of(name)):
            if torch.is_tensor(saved.get(key)) and not dtensor.is_sharded(saved[key]):
                saved[key] = _in_row_shards(member, saved[key])
    step = saved.get("step", 0)
    if not (isinstance(step, torch.Tensor) and step.dtype is torch.float64):
        saved["step"] = torch.tensor(float(step), dtype=torch.float64)
    for stored in member.stored[1:]:
        if (found := state.find(stored, entries)) is None:  # not yet created, which a loader must tell from lost
            saved[stored.name] = None
        elif state.is_unused(stored, entries):
            saved = {key: value for key, value in saved.items() if key not in stored.keys.values()} | {
                stored.name: None
            }
        elif found.format.code and engines.is_gathered_by_fsdp(member.param):
            # FSDP1 takes all state to have one dtype, and an element for each of the buffer's.
            codes, scales = (saved.pop(key) for key in (str(found.key), str(found.extra_key)))
            saved[stored.name] = formats.load(found.format, codes, scales, torch.float32, member.shape)
    return saved


def _in_row_shards(member: Member, held: torch.Tensor) -> torch.Tensor:
    """Matrix state as a DTensor. torch takes a plain tensor to be the same on all ranks, and would save only one's."""
    assert member.sharding
    if member.holds_matrices == (held.ndim > 2 and held.shape[0] == 0 and 0 not in member.shape):
        raise RuntimeError(f"{member.rule.name}: the factors of {member} are not on the rank that should have them")
    whole = held.contiguous() if member.holds_matrices else held.new_empty(held.shape[1:])
    whole = moved_to(whole, member.sharding.mesh.device_type)
    if member.owner is not None:
        dist.broadcast(whole, group=member.sharding.mesh.get_group(member.sharding.only_cut), group_src=member.owner)
    rows = member.sharding.along_first_axis()
    return rows.wrap_here(rows.part_of(whole).to(held.device), tuple(whole.shape))
