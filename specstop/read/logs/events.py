"""TensorBoard's event files, through its own reader."""

import re
from collections.abc import Iterator
from importlib import import_module

from specstop.errors import import_extra
from specstop.read.logs.table import SPLITS, Table
from specstop.read.storage import Location

HPARAMS = "hparams"


def read(location: Location) -> Table:
    table = Table.of(str(location), _entries(location))
    # add_hparams writes a run's final figures once, at step 0, in a file of their own.
    if table.columns.pop(HPARAMS, None) and not table.columns["step"].values.any():
        return Table(table.source)
    return table


def _entries(location: Location) -> Iterator[dict[str, float]]:
    import_extra("tensorboard", "tensorboard", f"reading {location}")
    loaders = import_module("tensorboard.backend.event_processing.event_file_loader")
    tensors = import_module("tensorboard.util.tensor_util")
    # Keras and add_scalars write one tag to a folder for each split.
    split = SPLITS.get(re.split("[-_]", location.parent.name.lower())[-1])
    entry: dict[str, float] = {}
    for event in loaders.LegacyEventFileLoader(location.path).Load():
        for value in event.summary.value:
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                number = tensors.make_ndarray(value.tensor).item()
            elif value.metadata.plugin_data.plugin_name == HPARAMS:
                yield {HPARAMS: 1, "step": 0}
                continue
            else:
                continue
            has_split = set(re.split("[^a-z]+", value.tag.lower())) & set(SPLITS)
            of_split = split and not has_split and value.tag != "epoch"
            tag = f"{split}/{value.tag.removeprefix('epoch_')}" if of_split else value.tag
            if entry.get("step") != event.step or tag in entry:
                yield entry
                entry = {"step": event.step}
            entry[tag] = number
    yield entry
