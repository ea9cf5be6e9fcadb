"""The roofline plot of a profile's blocks."""

import io
import textwrap
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from sdfast.bench.profile import Profile


def draw_roofline(profile: Profile) -> bytes:
    """A PNG. Each block is a point, whose area follows its time."""
    blocks = [block for block in profile.blocks if block.flops]
    peak, bandwidth = profile.flops_per_second / 1e12, profile.bytes_per_second / 1e12
    figure = Figure(figsize=(8, 5.5), dpi=150, layout="constrained")
    axes = figure.subplots()

    ridge = peak / bandwidth
    intensities = [ridge, *(block.flops / block.bytes_moved for block in blocks)]
    span = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    label = f"measured ceilings: {peak:.3g} TFLOP/s, {1e3 * bandwidth:.0f} GB/s"
    axes.loglog(span, np.minimum(peak, span * bandwidth), color="0.25", label=label)

    longest = max((block.microseconds for block in blocks), default=1)
    for kind, marker in zip(dict.fromkeys(block.kind for block in blocks), cycle("osD^vPX")):
        chosen = [block for block in blocks if block.kind == kind]
        axes.scatter(
            [block.flops / block.bytes_moved for block in chosen],
            [block.flops / block.microseconds / 1e6 for block in chosen],
            [15 + 200 * block.microseconds / longest for block in chosen],
            marker=marker,
            alpha=0.65,
            linewidths=0,
            label=kind,
        )
    axes.set(xlabel="FLOPs per byte moved", ylabel="TFLOP/s")
    axes.grid(which="both", alpha=0.15)
    for handle in axes.legend(loc="best", frameon=False, fontsize=9).legend_handles[1:]:
        handle.set_sizes([40])  # type: ignore[union-attr]
    job = profile.job
    lines = [
        f"{job.model} in {job.dtype} on {profile.environment.device}, backend {profile.backend}",
        job.summary,
    ]
    title = "\n".join(textwrap.fill(line, 100) for line in (*lines, *job.notices))
    axes.set_title(title, fontsize=9, loc="left", parse_math=False)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
