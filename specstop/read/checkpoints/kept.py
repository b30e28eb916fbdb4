"""The folder in which a callback keeps checkpoints from rotation. docs/live.md has its layout."""

import hashlib
import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from specstop.atomic import replacing
from specstop.read.checkpoints.numbering import SUFFIX
from specstop.read.checkpoints.saved import NOT_WEIGHTS

KEPT = "_specstop"  # the Trainer's push_to_hub leaves out what starts with an underscore
OLD_KEPT = "specstop-kept"  # of version 0.1: read, and never changed
MEANS = "average"
MANIFEST = "job.json"
BLOCK_BYTES, BLOCKS = 2**14, 64


class KnownSave(NamedTuple):
    """A checkpoint that a trainer wrote. Only a file with this fingerprint is taken for it."""

    name: str  # its path from the save folder
    copy_name: str
    time: float
    fingerprint: str


def fingerprint(path: Path) -> str | None:
    """A hash of samples of a checkpoint's weights and trainer state. None if it is not there."""
    with suppress(OSError):
        files = sorted(filter(_identifies, path.iterdir())) if path.is_dir() else [path]
        stats = ((file, file.stat()) for file in files)
        hashes = [_sampled(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats]
        return hashlib.sha256(b"".join(hashes)).hexdigest()[:16] if hashes else None
    return None


def _identifies(file: Path) -> bool:
    weights = SUFFIX.search(file.name) and not NOT_WEIGHTS.search(file.name)
    return bool(weights) or file.name == "trainer_state.json"


@lru_cache(maxsize=1 << 14)  # by the file's times too
def _sampled(file: Path, size: int, *times: int) -> bytes:
    """Evenly spaced blocks, the first and the last among them. A small file is read whole."""
    digest, last = hashlib.sha256(str(size).encode()), max(0, size - BLOCK_BYTES)
    with file.open("rb") as stream:
        for start in sorted({last * block // BLOCKS for block in range(BLOCKS + 1)}):
            stream.seek(start)
            digest.update(stream.read(BLOCK_BYTES))
    return digest.digest()


def read_manifest(job: Path) -> dict[str, Any]:
    """Empty if the job left none."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        manifest: dict[str, Any] = json.loads((job / MANIFEST).read_bytes())
        return manifest | {"saves": [KnownSave(*row) for row in manifest["saves"]]}
    return {}


def write_manifest(job: Path, manifest: dict[str, Any]) -> None:
    job.mkdir(parents=True, exist_ok=True)
    with replacing(job / MANIFEST) as draft:
        draft.write_text(json.dumps({"version": 1, **manifest}))


def copies_in(folder: Path) -> list[Path]:
    """The kept copies of the job whose latest save still lies in this folder."""
    found = []
    for job in sorted((folder / KEPT).glob("*")):
        saves = read_manifest(job).get("saves")
        if saves and fingerprint(folder / saves[-1].name) == saves[-1].fingerprint:
            copies = {job / save.copy_name: save for save in saves}
            found += [
                copy
                for copy, save in copies.items()
                if fingerprint(copy) == save.fingerprint != fingerprint(folder / save.name)
            ]
    return found
