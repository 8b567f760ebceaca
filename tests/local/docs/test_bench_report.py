"""How `make bench` judges its figures, and rewrites its page."""

import math
import runpy
from types import SimpleNamespace

import pytest
from support.harness import ROOT

report = SimpleNamespace(**runpy.run_path(str(ROOT / "tests/bench/report.py")))


@pytest.mark.parametrize(
    ("relation", "misses"),
    [
        ("at least", ["low", "nan"]),
        ("over", ["low", "equal", "nan"]),
        ("at most", ["high", "nan"]),
        ("under", ["equal", "high", "nan"]),
    ],
)
def test_a_target_names_the_cases_that_miss(relation, misses):
    figures = {"low": 3.999, "equal": 4, "high": 4.001, "nan": math.nan}
    assert report.Target("speed", relation, 4, figures).misses() == misses


def test_one_bad_case_misses_the_target():
    row = report.Target("speed", "at least", 4, {"small": 12.34, "large": 1.5}).row()
    assert row == ["speed", "at least 4", "12.3 (small), **1.50** (large)", "**missed**"]
    assert report.Target("speed", "at least", 4, {"": 12.34}).row()[2:] == ["12.3", "met"]


def test_a_target_with_no_figures_is_not_met():
    with pytest.raises(AssertionError, match="nothing was measured"):
        report.Target("speed", "at least", 4, {}).row()


def test_growth_is_judged_against_n_log_n():
    sizes = (4, 16, 64)
    assert report.against_n_log_n({n: n for n in sizes}) == pytest.approx(1 / 2)
    assert report.against_n_log_n({n: n * n for n in sizes}) == pytest.approx(16 / 3)


def test_a_part_rewrites_only_its_own_section():
    page = "<!-- bench: a -->\n{}\n<!-- end -->\nprose\n<!-- bench: b -->\nkept\n<!-- end -->\n"
    assert report.replace_section(page.format("old"), "a", r"\1") == page.format(r"\1")
    with pytest.raises(AssertionError, match="must have one"):
        report.replace_section(page, "c", "")
