"""Turns timings into a table, JSON and a plot."""

import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Contender

Row = dict[str, Any]


def machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else next(iter(names), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def row(case: Row, contender: Contender, baseline: Contender, moved: int | None = None, peak: int | None = None) -> Row:
    """`moved` is the bytes that our Plan moves; a peer's own traffic is not known."""
    is_plan = contender is baseline or contender.kind == "limit"
    return case | {
        "name": contender.name,
        "kind": contender.kind,
        "ms": 1e3 * contender.median,
        "spread": contender.spread,
        "steps": len(contender.seconds),
        "ratio": contender.median / baseline.median,
        "gb_per_s": moved / contender.median / 1e9 if moved and is_plan else None,
        "peak_mb": None if peak is None else peak / 1e6,
        "first_step_s": None if contender.kind == "limit" else contender.first_seconds,
    }


def table(rows: list[Row]) -> str:
    columns = {
        "ms": "9.2f",
        "spread": "7.0%",
        "steps": "6d",
        "ratio": "7.2f",
        "gb_per_s": "9.1f",
        "peak_mb": "9.1f",
        "first_step_s": "13.2f",
    }
    widths = {key: int(re.findall(r"\d+", spec)[0]) for key, spec in columns.items()}
    title = " ".join(str(rows[0][key]) for key in ("rule", "workload", "dtype"))
    lines = [f"\n{title:<44}" + "".join(key.rjust(width) for key, width in widths.items())]
    for each in rows:
        cells = (
            "-".rjust(widths[key]) if each[key] is None else format(each[key], spec) for key, spec in columns.items()
        )
        lines.append(f"  {each['name']:<42}" + "".join(cells))
    return "\n".join(lines)


def save_json(rows: list[Row], device: torch.device, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_suffix(".json").write_text(json.dumps({"machine": machine(device), "rows": rows}, indent=1))


def save_plot(rows: list[Row], output: Path) -> None:
    """For each rule and workload, how many times as fast we are as the fastest peer."""
    from matplotlib.figure import Figure

    leads: dict[str, dict[str, float]] = {}
    for each in (each for each in rows if each["kind"] == "peer"):
        by_rule = leads.setdefault(f"{each['workload']}, {each['dtype']}", {})
        by_rule[each["rule"]] = min(by_rule.get(each["rule"], float("inf")), each["ratio"])
    rules = list(dict.fromkeys(rule for by_rule in leads.values() for rule in by_rule))
    if not rules:
        return
    figure = Figure(figsize=(max(7.0, 0.3 * len(rules) * len(leads)), 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(leads)
    for index, (label, by_rule) in enumerate(leads.items()):
        places = [rules.index(rule) - 0.4 + (index + 0.5) * width for rule in by_rule]
        axes.bar_label(axes.bar(places, list(by_rule.values()), width, label=label), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rules)), rules, rotation=90 if len(rules) > 8 else 0)
    axes.set_ylabel("times as fast as the fastest\neager or fused peer")
    axes.legend(frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output.with_suffix(".png"), dpi=130)
