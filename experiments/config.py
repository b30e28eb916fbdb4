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
    meant_to: str  # overfit | learn: what the recipe was written for, before it was trained
    task: str  # translate | lm | classify | tune-bert | tune-gpt | tune-pythia
    width: int
    depth: int  # layers in each stack
    norm: str  # pre | post
    init: str  # default | xavier | normal | pretrained | lora
    optimizer: str  # adam | sgd | muon
    lr: float
    decay: float  # decoupled weight decay
    schedule: str  # constant | cosine | exponential | linear | rsqrt
    dropout: float
    examples: int  # in the training set
    batch: int
    passes: int  # over the training set
    checkpoints: int  # evenly spaced; named by epoch if there is one a pass, and else by step
    log_every: int  # steps between two entries of the training loss
    scored: int  # held-out examples that give the validation loss
    seed: int

    @property
    def steps_a_pass(self) -> int:
        return self.examples // self.batch

    @property
    def steps(self) -> int:
        return self.steps_a_pass * self.passes


def configurations(table: Path = TABLE) -> dict[str, Config]:
    types = {field.name: field.type for field in fields(Config)}
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        row["name"]: Config(**{key: types[key](text) for key, text in row.items()}) for row in rows
    }
