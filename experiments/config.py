"""The table of training configurations."""

import csv
from dataclasses import dataclass, fields
from pathlib import Path

HERE = Path(__file__).parent
TABLE = HERE / "configurations.csv"
LOGS = HERE / "logs"
SAMPLE = "sample"  # the row behind sample_checkpoints/


@dataclass(frozen=True)
class Config:
    """One row of configurations.csv."""

    name: str
    split: str  # dev | test | retest | sample: see docs/evidence.md
    task: str  # translate | lm | classify | finetune
    width: int
    depth: int  # layers in each stack
    norm: str  # pre | post
    init: str  # default | xavier | normal | pretrained
    optimizer: str  # adam | sgd | muon
    lr: float
    decay: float  # decoupled weight decay
    schedule: str  # constant | cosine | linear | rsqrt
    dropout: float
    data: float  # share of the training set that is used
    batch: int
    batches: int  # between two checkpoints: this is an "epoch"
    epochs: int
    scored: int  # held-out examples that give the validation figures
    seed: int


def configurations() -> dict[str, Config]:
    types = {field.name: field.type for field in fields(Config)}
    with TABLE.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        row["name"]: Config(**{key: types[key](text) for key, text in row.items()}) for row in rows
    }
