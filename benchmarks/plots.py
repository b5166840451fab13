"""The look that the plots in the docs share."""

import contextlib


@contextlib.contextmanager
def figure(path, *, width, height, rows=1, columns=1):
    """Yield a flat list of axes, and save the figure afterwards."""
    from matplotlib.figure import Figure  # Only the benchmarks' own environment has it.

    canvas = Figure((width, height), dpi=110, layout="constrained")
    all_axes = list(canvas.subplots(rows, columns, squeeze=False).flat)
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
    yield all_axes
    canvas.savefig(path)
