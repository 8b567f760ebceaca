"""Small plots, side by side."""

import io
import statistics

from matplotlib.figure import Figure
from PIL import Image


def plot(directory, name, description, panels, x_label, y_label, log="", x_names=None):
    """`panels` is {title: {line: {x: y}}}, and `log` names the logarithmic axes. Returns the
    Markdown that shows the image."""
    figure = Figure(figsize=(9, 3.4), dpi=90, layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for label, points in lines.items():
            style = "-" if label.startswith("Reknit") else "--"
            marker = "." if len(points) < 20 else ""
            axes.plot(list(points), list(points.values()), style, marker=marker, label=label)
        axes.set(title=title, xlabel=x_label, **{f"{axis}scale": "log" for axis in log})
        if x_names:
            axes.set_xticks(list(x_names), x_names.values(), fontsize=8)
            axes.set_xticks([], minor=True)
        axes.grid(color="0.9")
    row[0].set_ylabel(y_label)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return save(figure, directory, name, description)


def bars(directory, name, description, panels):
    """`panels` is {title: {bar: values}}. A bar shows their mean, and several are dots too."""
    figure = Figure(figsize=(9, 2.6), dpi=90, layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, figures) in zip(row, panels.items(), strict=True):
        for label, values in figures.items():
            mean = statistics.mean(values)
            axes.barh(label, mean, color="C0" if label.startswith("Reknit") else "0.7")
            if len(values) > 1:
                axes.plot(values, [label] * len(values), "k.", markersize=3)
            axes.annotate(f"  {mean:.1f}", (max(values), label), va="center")
        axes.set_title(title)
        axes.margins(x=0.14)
    row[0].invert_yaxis()
    return save(figure, directory, name, description)


def save(figure, directory, name, description):
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png")
    (directory / "images").mkdir(parents=True, exist_ok=True)
    image = Image.open(drawn).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
    image.save(directory / "images" / f"{name}.png", optimize=True)
    return f"![{description}](images/{name}.png)"
