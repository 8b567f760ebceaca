"""LightGBM and XGBoost with no faults, against their own transports."""

from statistics import median

from launch import HERE, PYTHON, agreed_result, run_peer, run_reknit
from report import Section, Target, table

LIBRARIES, ROWS, RUNS = ("LightGBM", "XGBoost"), 100_000, 3
HEAD = [
    "ms a round",
    "Reknit",
    "Its own transport",
    "Later rounds: Reknit",
    "Later rounds: its own",
]


def measure(library, ranks, quick):
    """The two take turns, as one run can differ from the next by more than the target allows."""
    trainer = [PYTHON, HERE / "boosting_trainer.py", library.lower()]
    plan = [ROWS, 25 if quick else 61]
    ours, theirs = [], []
    for _ in range(1 if quick else RUNS):
        ours.append(agreed_result(run_reknit(ranks, [*trainer, "reknit", *plan]), ranks))
        theirs.append(agreed_result(run_peer(ranks, [*trainer, "own", *plan]), ranks))
    models = {result["model"] for result in ours + theirs}
    assert len(models) == 1, f"{library}'s own transport gave another model"
    return [
        1000 * median(result["seconds"][span] for result in results)
        for span in (0, 1)
        for results in (ours, theirs)
    ]


def run(options):
    found = {
        f"{library}, {ranks} ranks": measure(library, ranks, options.quick)
        for library in LIBRARIES
        for ranks in options.ranks or (2, 4)
    }
    rows = [[case, *row] for case, row in found.items()]
    ratios = {case: ours / theirs for case, (ours, theirs, *_) in found.items()}
    return Section(
        [table(HEAD, rows)],
        [Target("Boosting: time over its own transport's", "at most", 1.1, ratios)],
    )
