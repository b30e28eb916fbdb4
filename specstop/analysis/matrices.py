"""matrices: what --matrix can ask for."""

from dataclasses import dataclass
from typing import Unpack

from specstop.analysis.options import Options, split
from specstop.analysis.request import Request
from specstop.analysis.source import Source
from specstop.checkpoints.discovery import find_run
from specstop.checkpoints.loading import open_model, said_of
from specstop.checkpoints.log import is_log
from specstop.checkpoints.model import Model
from specstop.checkpoints.selection import MatrixInfo, Target
from specstop.checkpoints.storage import PathLike, locate
from specstop.errors import CheckpointError, MatrixError, SpecstopError


@dataclass(frozen=True)
class Listed(MatrixInfo):
    """`problem` says why the matrix cannot be analysed as things stand."""

    problem: str | None = None


def matrices(
    path: PathLike = ".", *, all: bool = False, **options: Unpack[Options]
) -> list[Listed]:
    """The attention matrices of a run, checkpoint or log; with `all`, every 2-D tensor."""
    _, read, work = split(options)
    location = locate(path)
    if is_log(location):
        source = Source(path, Request(patterns=("*", "*:all")), read, work)
        source.refresh()
        firsts = (
            next((r.matrix for r in group if r.matrix), None) for _, group in source.grouped()
        )
        return [Listed(**vars(info)) for info in firsts if info]
    run = find_run(location, read)
    errors: list[SpecstopError] = []
    for candidate in run.candidates:
        try:
            with open_model(candidate, read) as model:
                named = [target for target in model.targets if target.name]
                others = [t for t in model.targets if not t.name and len(t.shape) == 2]
                others = [target for target in others if target.part in ("", "all")]
                if not named and not others:
                    raise CheckpointError("holds no 2-D weights.", "give the model's weights.")
                return [_listed(model, t) for t in (named + others if all or not named else named)]
        except (CheckpointError, MatrixError) as error:
            errors.append(said_of(run.root / candidate.path, error))
    raise errors[0]


def _listed(model: Model, target: Target) -> Listed:
    try:
        return Listed(**vars(model.describe(target)))
    except (CheckpointError, MatrixError) as error:
        dtype = model.tensors[target.key].dtype
        problem = f"The checkpoint {error.message} To read it, {error.hint}"
        return Listed(target.label, target.key, target.shape, dtype=dtype, problem=problem)
