"""The files beside a checkpoint's weights that a model needs in order to load."""

import re
from collections.abc import Collection

from specstop.read.checkpoints.numbering import SUFFIX
from specstop.read.checkpoints.saved import AVERAGED, MEAN_RECORD, NOT_WEIGHTS, SavedCheckpoint
from specstop.read.storage import Location

OF_TRAINING = re.compile(
    r"trainer_state\.json|latest|zero_to_fp32\.py|global_step\d+|runs|logs?|wandb"
    r"|\..*|.*\.(pkl|log|tfevents\..*)|(optim|sched|rng|random).*"
)
DEPTH = 2


def side_files(
    saved: SavedCheckpoint, own: Collection[str]
) -> tuple[dict[str, Location], list[str]]:
    """Those to copy, by their names in the output; and any weights that are not among `own`."""
    assert saved.weights
    configs = {f.name: f for f in saved.side_files[::-1] if f.name.endswith("config.json")}
    in_folder = saved.weights.name != saved.name
    found = _beneath(saved.weights.parent, DEPTH) if in_folder else {}
    weights = {name for name in found if SUFFIX.search(name) and not name.endswith(".json")}
    others = [
        name for name in sorted(weights - {*own}) if not NOT_WEIGHTS.search(name.rpartition("/")[2])
    ]
    indexes = {name for name in found if name.endswith(".index.json")} - {saved.weights.name}
    left_out = weights | indexes | {MEAN_RECORD}
    return configs | {name: file for name, file in found.items() if name not in left_out}, others


def _beneath(folder: Location, depth: int) -> dict[str, Location]:
    found = {}
    for entry in folder.entries():
        if OF_TRAINING.fullmatch(entry.name):
            continue
        if not entry.is_dir:
            found[entry.name] = entry.location
        elif depth and not AVERAGED.search(entry.name):
            inner = _beneath(entry.location, depth - 1)
            found |= {f"{entry.name}/{name}": file for name, file in inner.items()}
    return found
