"""The sets of weights in a checkpoint that is a folder: a UNet beside a text encoder, say."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from specstop.read.checkpoints.numbering import stem
from specstop.read.checkpoints.saved import (
    MEAN_RECORD,
    NOT_WEIGHTS,
    folders_among,
    is_labelled,
    is_model_file,
    model_files,
    weight_files,
)
from specstop.read.storage import FileInfo, Location

DEPTH = 3
Lister = Callable[[Location], list[FileInfo]]


def parts_in(folder: Location, entries: Lister | None = None) -> dict[str, FileInfo]:
    """Each set's file, under a name that is the same in every checkpoint of the run."""
    found = {}
    for prefix, listed in folders_in(folder, entries or (lambda inner: inner.entries())):
        if NOT_WEIGHTS.search(prefix):
            continue
        files = weight_files(listed)
        # model.safetensors and pytorch_model.bin are the same weights in two formats.
        whole = [file for file in files if is_model_file(file) and "adapter" not in file.name]
        seen = Counter[str]()
        for file in [*model_files(whole), *(file for file in files if file not in whole)]:
            name = "model" if file in whole else re.sub(r"\d+", "N", stem(file.name))
            seen[name] += 1
            found[prefix + name + (f" {seen[name]}" if seen[name] > 1 else "")] = file
    return found


def folders_in(
    folder: Location, entries: Lister, prefix: str = ""
) -> Iterator[tuple[str, list[FileInfo]]]:
    """The listing of a checkpoint and of its own folders, each with its path, such as "unet/".

    Other checkpoints, DeepSpeed's global_step folder, means and links are not its own.
    """
    listed = entries(folder)
    if prefix and any(entry.name == MEAN_RECORD for entry in listed):
        return
    yield prefix, listed
    for entry in folders_among(listed) if prefix.count("/") < DEPTH else ():
        own = entry.name[0] not in "._" and not is_labelled(entry.name)
        if own and entry.location.identity().startswith(f"{folder.identity()}/"):
            yield from folders_in(entry.location, entries, f"{prefix}{entry.name}/")
