"""Draws the picture of `optdsl compare`: paths over each surface, and loss curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optdsl.cli.problems import SURFACES, Run, Surface

_LOWEST = 1e-12  # of a logarithmic axis


@dataclass(frozen=True)
class Result:
    title: str
    rate: object
    run: Run

    def __str__(self) -> str:
        loss = f"{self.run.score:#.3g}".rstrip(".") if math.isfinite(self.run.score) else "diverged"
        return f"{loss} (lr {self.rate:.2g})" if isinstance(self.rate, int | float) else loss


def _style(position: int) -> dict[str, Any]:
    return {"color": f"C{position % 10}", "linestyle": ("-", "--", ":", "-.")[position // 10 % 4], "linewidth": 1.3}


def draw(on_surfaces: Sequence[Sequence[Result]], on_model: Sequence[Result], output: Path) -> None:
    with rc_context({"text.parse_math": True, "text.usetex": False}):
        figure = Figure(figsize=(16, 8), layout="constrained")
        grid = figure.add_gridspec(2, len(SURFACES) + 1, width_ratios=[*[1] * len(SURFACES), 1.4])
        for column, (surface, results) in enumerate(zip(SURFACES, on_surfaces, strict=True)):
            _draw_paths(figure.add_subplot(grid[0, column]), surface, results)
            _draw_heights(figure.add_subplot(grid[1, column]), results)
        _draw_training(figure.add_subplot(grid[:, -1]), on_model)
        handles = [Line2D([], [], **_style(position)) for position in range(len(on_model))]
        titles = [result.title for result in on_model]
        legend = figure.legend(handles, titles, loc="outside upper center", ncols=6, frameon=False, fontsize=12)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a setting may hold dollar signs
        figure.savefig(output, dpi=100, format="png")


def _draw_paths(axes: Axes, surface: Surface, results: Sequence[Result]) -> None:
    x, y = np.meshgrid(*(np.linspace(*bounds, 200) for bounds in surface.bounds))
    axes.contour(x, y, np.log1p(surface.height(x, y)), levels=14, colors="0.8", linewidths=0.7)
    for position, result in enumerate(results):
        path = np.array(result.run.path or [surface.start])
        axes.plot(*path.T, alpha=0.85, marker="o", markevery=[-1], markersize=5, **_style(position))
    axes.plot(*surface.start, "ks", markersize=5)
    axes.plot(*surface.minimum, "k*", markersize=12, fillstyle="none")
    axes.set(title=surface.name, xlim=surface.bounds[0], ylim=surface.bounds[1])


def _draw_heights(axes: Axes, results: Sequence[Result]) -> None:
    heights = [np.clip(result.run.losses, _LOWEST, 1 / _LOWEST) for result in results]
    for position, curve in enumerate(heights):
        axes.plot(curve, alpha=0.85, **_style(position))
    axes.set(yscale="log", xlabel="step", ylabel="loss")
    _crop(axes, results, rise=1000, margin=0.5)
    axes.grid(alpha=0.3)


def _crop(axes: Axes, results: Sequence[Result], *, rise: float, margin: float) -> None:
    """A run that diverges leaves the picture at `rise` times its first loss, instead of flattening the others."""
    top = rise * max((result.run.losses[0] for result in results if result.run.losses), default=math.inf)
    if axes.dataLim.ymax > top:
        axes.set_ylim(margin * axes.dataLim.ymin, top)


def _draw_training(axes: Axes, results: Sequence[Result]) -> None:
    for position, result in enumerate(results):
        losses = result.run.losses
        means = [np.mean(losses[max(end - 10, end // 2) : end]) for end in range(1, len(losses) + 1)]
        axes.plot(means, **_style(position))
    _crop(axes, results, rise=1.1, margin=0.98)
    axes.set(title="Transformer on Python's help text", xlabel="step", ylabel="training loss, mean of 10 steps")
    axes.grid(alpha=0.3)
