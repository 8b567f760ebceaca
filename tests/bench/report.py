"""Judges targets, and writes a part's section of the page."""

import math
import operator
import re
import statistics
from dataclasses import dataclass, field

RELATIONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "under": operator.lt,
    "over": operator.gt,
}


def number(value):
    """Three significant digits, or all those before the point."""
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{0 if isinstance(value, int) else max(places, 0)}f}"


def spread(values):
    return f"{number(statistics.mean(values))} ({number(min(values))} to {number(max(values))})"


def size_name(size):
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def table(head, rows):
    def line(cells):
        return "| " + " | ".join(c if isinstance(c, str) else number(c) for c in cells) + " |"

    return "\n".join([line(head), "|" + "---|" * len(head), *map(line, rows)])


def against_n_log_n(costs):
    """From costs by size: the worst growth from the smallest size, over that of n log n."""
    first, *others = sorted(costs)
    scaled = {n: cost / (n * math.log(n)) for n, cost in costs.items()}
    return max(scaled[n] / scaled[first] for n in others)


@dataclass
class Target:
    """Met only if every one of its figures is within the bound."""

    what: str
    relation: str
    bound: float
    figures: dict  # by case

    def misses(self):
        assert self.figures, f"nothing was measured for: {self.what}"
        holds = RELATIONS[self.relation]
        return [case for case, figure in self.figures.items() if not holds(figure, self.bound)]

    def row(self):
        misses = self.misses()
        cells = []
        for case, figure in self.figures.items():
            text = f"**{number(figure)}**" if case in misses else number(figure)
            cells.append(f"{text} ({case})" if case else text)
        verdict = "**missed**" if misses else "met"
        return [self.what, f"{self.relation} {self.bound:g}", ", ".join(cells), verdict]


@dataclass
class Section:
    blocks: list = field(default_factory=list)
    targets: list = field(default_factory=list)

    def text(self):
        rows = [target.row() for target in self.targets]
        verdicts = [table(["Measure", "Target", "Found", "Verdict"], rows)] if rows else []
        return "\n\n".join([*self.blocks, *verdicts])


def replace_section(page, part, text):
    opening, closing = f"<!-- bench: {part} -->", "<!-- end -->"
    pattern = f"{re.escape(opening)}.*?{closing}"
    page, count = re.subn(pattern, lambda _: f"{opening}\n{text}\n{closing}", page, flags=re.S)
    assert count == 1, f"the page must have one {opening}"
    return page
