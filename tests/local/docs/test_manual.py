"""Compares the manual with the code."""

import re

from support.harness import ROOT
from support.manual import prose, rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def names(table):
    return {name for row in table for name in re.findall(r"`(.+?)`", row[0])}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_settings():
    source = (ROOT / "sidecar/config/settings.c").read_text()
    entries = re.findall(
        r'\{"([\w-]+)",\s+\w+,\s+([^,]+),\s+FIELD\(\w+\),\s+(?:"(.*?)"|NULL)', source
    )
    page = {row[0].strip("`"): row for row in rows("settings.md", "Annotations and flags")}
    assert page.keys() == {name for name, _, _ in entries}
    for name, places, default in entries:
        _, annotation, flag, stated, *_ = page[name]
        assert bool(annotation) == bool(re.search("ANYWHERE|ANNOTATION", places)), name
        assert bool(flag) == bool(re.search("ANYWHERE|FLAGS|RUN", places)), name
        assert not default or stated == f"`{default}`", name


def test_helm_values():
    values = re.findall(r"^(\w+):", (ROOT / "helm/reknit/values.yaml").read_text(), re.M)
    assert {name.split(".")[0] for name in names(rows("settings.md", "Helm values"))} == set(values)


def test_events():
    files = [*ROOT.glob("sidecar/**/*.[ch]"), *ROOT.glob("operator-hooks/**/*.c")]
    source = "".join(file.read_text() for file in files)
    # The name follows the level, and may be chosen by a condition.
    arguments = re.findall(r"\bRK_(?:INFO|WARN|ERROR),\s+([^,;]+),", source)
    logged = set(re.findall(r'"(\w+)"', "".join(arguments)))
    page = ROOT / "docs/events.md"
    assert "ring_formed" in logged
    assert not {event for event in logged if f"`{event}`" not in page.read_text()}
    assert not {event for event in names(rows(page.name)) if f'"{event}"' not in source}


def test_make_goals_exist():
    rules = "".join(file.read_text() for file in [ROOT / "Makefile", *ROOT.glob("[!b]*/**/*.mk")])
    goals = " ".join(re.findall(r"^\.PHONY: (.*)", rules, re.M)).split()
    for page in PAGES:
        for goal in re.findall(
            r"(?:`|^)make ([a-z][\w-]*)(?=`|$| +[#A-Z])", page.read_text(), re.M
        ):
            assert goal in goals or goal.startswith("test-unit-"), f"{page.name}: make {goal}"


def test_the_index_has_every_page():
    index = prose(ROOT / "README.md").split("## Manual")[1]
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in index]


def test_the_readmes_manifest_is_the_example():
    (shown,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert (ROOT / "docs/examples/finetune-job.yaml").read_text().endswith(shown)
