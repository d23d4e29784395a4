"""The ratios of the main tables as a picture."""

import matplotlib.pyplot as plt


def draw(tables, path):
    figure, axes = plt.subplots(1, len(tables), figsize=(11, 3.6), squeeze=False, sharex=True, layout="constrained")
    for ax, (title, rows) in zip(axes[0], tables.items(), strict=True):
        points = [(*row.name.split(": "), row.ratio) for row in rows if row.peer != "cuthbert"]
        shapes, jobs = (list(dict.fromkeys(point[field] for point in points)) for field in (0, 1))
        for job, marker in zip(jobs, "os^Dv", strict=False):
            ax.plot(
                *zip(*[(ratio, shapes.index(shape)) for shape, kind, ratio in points if kind == job], strict=True),
                marker,
                label=job,
                alpha=0.8,
            )
        ax.axvline(1, color="0.4", linewidth=1)
        ax.set(xscale="log", title=title, xlabel="times faster than the fastest peer", ylim=(len(shapes) - 0.5, -0.5))
        ax.set_xticks(ticks := [1, 2, 4, 10, 30, 100], map(str, ticks))
        ax.set_yticks(range(len(shapes)), shapes)
        ax.grid(alpha=0.25)
    figure.legend(*axes[0, -1].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
