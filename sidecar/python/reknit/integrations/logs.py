"""Takes a log back to a checkpoint's step, so that it has each step once."""

import csv
import importlib
import itertools
from pathlib import Path
from typing import Any


def purge_events(writer: Any, step: int, spared_before: float | None) -> None:
    """Has TensorBoard drop what it has read of this step and later ones.

    The points from before `spared_before` are an earlier training's, and are written again.
    """
    events = importlib.import_module("tensorboard.compat.proto.event_pb2")
    restart = events.SessionLog(status=events.SessionLog.START)
    writer._get_file_writer().add_event(events.Event(session_log=restart), step)
    if spared_before is None:
        return
    loaders = importlib.import_module("tensorboard.backend.event_processing.event_file_loader")
    spared = {
        event.SerializeToString(): event
        for path in sorted(Path(writer.get_logdir()).glob("*tfevents*"))
        for event in loaders.LegacyEventFileLoader(str(path)).Load()
        if event.HasField("summary") and event.step >= step and event.wall_time < spared_before
    }
    for event in spared.values():
        writer._get_file_writer().add_event(event, event.step, event.wall_time)


class CsvLog:
    """For the writer of Lightning's CSVLogger, which rewrites its file for each new column."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        rows = self._read()
        self._rows = len(rows)
        if rows and not writer.metrics_keys:  # an earlier run's, which this process passed over
            writer.metrics_keys = list(rows[0])
        save = writer.save

        def count_and_save() -> None:
            self._rows += len(writer.metrics)
            save()

        writer.save = count_and_save

    def state_dict(self) -> Any:
        return self._rows, self._writer.metrics_keys, self._writer.metrics

    def load_state_dict(self, saved: Any) -> None:
        writer = self._writer
        self._rows, writer.metrics_keys, writer.metrics = saved
        rows = list(itertools.islice(self._read(), self._rows))
        path = writer.metrics_file_path
        if rows:
            with writer._fs.open(f"{path}.new", "w", newline="") as file:
                table = csv.DictWriter(file, writer.metrics_keys, extrasaction="ignore")
                table.writeheader()
                table.writerows(rows)
            writer._fs.mv(f"{path}.new", path)
        elif writer._fs.isfile(path):
            writer._fs.rm_file(path)

    def _read(self) -> list[dict[str, str]]:
        if not self._writer._fs.isfile(self._writer.metrics_file_path):
            return []
        with self._writer._fs.open(self._writer.metrics_file_path, "r", newline="") as file:
            return list(csv.DictReader(file))
