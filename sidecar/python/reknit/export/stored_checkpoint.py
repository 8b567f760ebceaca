"""Reads a checkpoint's files, as docs/internals/checkpoint-format.md describes them."""

import functools
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest as checksum_of

from .._core.errors import Error

_FOLDER = re.compile(r"checkpoint-g(\d+)-p(\d+)-e(\d+)-s\d+")
_NEWEST_FORMAT = 2
_MANIFEST_TAIL = 35
_BLOCK = 1 << 20
_ALIGNMENT = 64
_WORD = (1 << 64) - 1


class DamagedError(Error):
    pass


def folders_in(directory: Path) -> list[Path]:
    """The committed ones, newest first."""
    if (directory / "manifest.json").exists():
        return [directory.resolve()]
    found = [
        ([*map(int, match.groups())], path)
        for path in directory.iterdir()
        if (match := _FOLDER.fullmatch(path.name)) and (path / "manifest.json").exists()
    ]
    return [path for _, path in sorted(found, reverse=True)]


class _File:
    def __init__(self, path: Path, listed: dict[str, Any]) -> None:
        self._path = path
        if not path.exists() or path.stat().st_size != listed["size"]:
            raise DamagedError(f"{path.name} is missing or cut short")
        with path.open("rb") as file:
            header = file.read(68)
            header += file.read(min(int.from_bytes(header[64:], "little"), _BLOCK))
        self._seed = checksum_of(header)
        if self._seed != int(listed["checksum"], 16):
            raise DamagedError(f"the header of {path.name} has changed")
        self._start = len(header) + 8
        self._format = struct.unpack_from("<I", header, 8)[0]
        self.length, self._format_1_checksum = struct.unpack_from("<2Q", header, 48)

    def read(self, start: int, end: int) -> Iterator[memoryview]:
        """Of the payload, in pieces."""
        with self._path.open("rb") as file:
            if self._format == 1:
                file.seek(self._start)
                payload = memoryview(file.read())
                self._check(checksum_of(payload), self._format_1_checksum)
                yield payload[start:end]
                return
            for number in range(start // _BLOCK, -(-end // _BLOCK)):
                file.seek(self._start + number * (_BLOCK + 8))
                stored = memoryview(file.read(_BLOCK + 8))
                block, at = stored[:-8], number * _BLOCK
                seed = (self._seed + number) & _WORD
                self._check(checksum_of(block, seed), int.from_bytes(stored[-8:], "little"))
                yield block[max(start - at, 0) : end - at]

    def payload(self) -> memoryview:
        whole = bytearray()
        for piece in self.read(0, self.length):
            whole += piece
        return memoryview(whole)

    def _check(self, found: int, stored: int) -> None:
        if found != stored:
            raise DamagedError(f"the contents of {self._path.name} have changed")


class StoredCheckpoint:
    def __init__(self, folder: Path) -> None:
        text = (folder / "manifest.json").read_bytes()
        if b'"%016x"' % checksum_of(text[:-_MANIFEST_TAIL]) not in text[-_MANIFEST_TAIL:]:
            raise DamagedError("its manifest has changed")
        manifest = json.loads(text)
        if manifest["format"] > _NEWEST_FORMAT:
            raise Error(f"{folder.name} has the format of a later release: upgrade the package")
        self.step: int = manifest["step"]
        self._files: dict[str, dict[int, _File]] = {}
        for listed in manifest["files"]:
            kind, _, rest = listed["name"].removesuffix(".rk").partition("-")
            home = folder.parent / manifest["frozen"] if kind == "frozen" else folder
            number = int(rest.partition("-")[0] or 0)
            self._files.setdefault(kind, {})[number] = _File(home / listed["name"], listed)
        self._processes = _processes_of(folder / "common.rk")

    def shared(self) -> memoryview:
        payload = self._files["common"][0].payload()
        at = 8
        for _ in range(_number(payload, 0)):  # set-up entries, whose last field is a length
            at += 8 + _number(payload, at)
            at += _number(payload, at - 8)
        return payload[at:]

    def local_parts(self) -> Iterator[memoryview]:
        """Of each rank that has one, in order."""
        for _, file in sorted(self._files.get("slot", {}).items()):
            payload = file.payload()
            if self._processes == 1:
                yield payload
                continue
            at = _aligned(8 * self._processes)
            for process in range(self._processes):
                length = _number(payload, 8 * process)
                yield payload[at : at + length]
                at += _aligned(length)

    def region(self, name: str) -> bytearray:
        """The bytes that the trainers lent under this name, as they were at the boundary."""
        key, regions = _key_of(name), self._regions
        if (place := regions.get(key ^ _WORD, regions.get(key))) is None:
            raise Error(f"the checkpoint's image lacks {name!r}")
        return self._read_image(*place)

    @functools.cached_property
    def _regions(self) -> dict[int, tuple[int, int]]:
        index = self._read_image(8, 24 * _number(memoryview(self._read_image(0, 8)), 0))
        return {key: (offset, size) for key, size, offset in struct.iter_unpack("<3Q", index)}

    def _read_image(self, offset: int, size: int) -> bytearray:
        data = bytearray()
        for kind in ("image", "frozen"):
            for _, share in sorted(self._files.get(kind, {}).items()):
                start, end = max(offset, 0), min(offset + size, share.length)
                for piece in share.read(start, end) if start < end else ():
                    data += piece
                offset -= share.length
        return data


def _processes_of(common: Path) -> int:
    """It is the first line of the environment, which ends the header."""
    with common.open("rb") as file:
        fields = file.read(int.from_bytes(file.read(68)[64:], "little"))
    match = re.search(rb"\0reknit\.dev/processes=(\d+)", fields)
    return int(match[1]) if match else 1


def _number(data: memoryview, at: int) -> int:
    return int.from_bytes(data[at : at + 8], "little")


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _key_of(name: str) -> int:
    """As rk_checksum_bytes in sidecar/shm/checksum.h."""

    def term(word: int, key: int) -> int:
        mixed = word ^ key
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            mixed = (mixed ^ mixed >> 33) * factor & _WORD
        return mixed ^ mixed >> 33

    step, data = 0x9E3779B97F4A7C15, name.encode(errors="backslashreplace")
    word = bytearray(8)  # a short last word keeps the high bytes of the one before
    total = key = term(0, step)
    for at in range(0, len(data), 8):
        key = (key + step) & _WORD
        word[: len(data[at : at + 8])] = data[at : at + 8]
        total += term(int.from_bytes(word, "little"), key)
    return total & _WORD
