"""Reads the pages of the manual."""

import re

from support.harness import ROOT


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def rows(page, heading=""):
    """The cells of the rows that begin with a name, in a section or in the whole page."""
    text = prose(ROOT / "docs" / page)
    if heading:
        text = text.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [[c.strip() for c in row.split("|")] for row in re.findall(r"^\| (`.*)", text, re.M)]
