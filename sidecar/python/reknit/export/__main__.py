"""Writes the model of a checkpoint-dir's newest checkpoint to a safetensors file."""

import argparse
import sys
from pathlib import Path

from .._core.errors import Error


def export(directory: Path, output: Path, name: str | None) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from .model import is_before_loops_end, read_model
    from .stored_checkpoint import DamagedError, StoredCheckpoint, folders_in

    for folder in folders_in(directory):
        try:
            checkpoint = StoredCheckpoint(folder)
            chosen, others, tensors = read_model(checkpoint, name)
        except DamagedError as damage:
            print(f"{folder.name} is damaged, so it is passed over: {damage}", file=sys.stderr)
            continue
        try:
            save_file(tensors, output, {"format": "pt", "step": str(checkpoint.step)})
        except SafetensorError as failure:
            raise Error(f"cannot write {output}: {failure}") from None
        print(f"Wrote {len(tensors)} tensors of {chosen!r} at step {checkpoint.step} to {output}.")
        if is_before_loops_end(checkpoint) and not (folder / "finished").exists():
            print("This is not the final model: its loop had not ended.", file=sys.stderr)
        if others:
            print(f"--model chooses another of its models: {', '.join(map(repr, others))}.")
        return
    raise Error(f"{directory} holds no whole checkpoint")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m reknit.export", description=__doc__)
    parser.add_argument("directory", type=Path, help="a checkpoint-dir, or one checkpoint in it")
    parser.add_argument("output", type=Path, help="the .safetensors file to write")
    parser.add_argument(
        "--model", help="its keyword in State, or its position there from 1 (default: the first)"
    )
    arguments = parser.parse_args()
    name = arguments.model
    try:
        name = f"argument {name}" if name and name.isdigit() else name
        export(arguments.directory, arguments.output, name)
    except ModuleNotFoundError as missing:
        sys.exit(f"reknit.export: {missing}: install the package with its extra, reknit[export]")
    except (Error, OSError) as failure:
        sys.exit(f"reknit.export: {failure}")


if __name__ == "__main__":
    main()
