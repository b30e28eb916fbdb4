"""Find the run at a path and the checkpoints in it, from names alone."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from specstop.checkpoints.formats import DISTRIBUTED_INDEX, SHARD_INDEX, nesting
from specstop.checkpoints.formats.sharded import SHARD
from specstop.checkpoints.limits import FOLDER_DEPTH
from specstop.checkpoints.options import ReadOptions
from specstop.checkpoints.positions import SUFFIX, Stamp, bare_numbers, from_name, from_regex, stem
from specstop.checkpoints.storage import Entry, Location, cause
from specstop.errors import RunError

NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(?:optim|opt(?:_state)?[-_.]?\d*\.\w+$|sched|rng_state|random_state|scaler|sampler"
    r"|training_args|dataloader|dl_state|custom_checkpoint|extra_state|tokenizer|vocab)",
    re.IGNORECASE,
)
MODEL_FILE = re.compile(r"(pytorch_|adapter_)?model(_fsdp)?|.*model_states|\.metadata")
CHECKPOINT_FOLDER = re.compile(
    r"(check_?point|ckpt|chkpt|snapshot|save|model|state)?[-_]?\d+", re.I
)
RANK = re.compile(r"(?:mp_rank|tp_rank|consolidated|(?<![a-z])tp|-model)[._]?(\d+)")
NOT_SEARCHED = ("site-packages", "node_modules", "__pycache__")
BEST = re.compile("best", re.IGNORECASE)
SIDE_FILES = ("config.json", "adapter_config.json", "trainer_state.json")


class NoCheckpointsError(RunError):
    """There is nothing to read, or nothing yet."""


@dataclass(frozen=True)
class Candidate:
    """One checkpoint on disk."""

    path: str  # relative to the path that the user gave
    weights: Location | None  # the file to open; None for a folder that holds none
    stamp: Stamp  # what its name says
    version: str = ""  # changes when it is rewritten
    modified: float = 0.0
    side_files: tuple[Location, ...] = ()  # those of SIDE_FILES that apply, the nearest first
    ranks: int = 1  # of tensor parallelism

    @property
    def numbered(self) -> bool:
        return bool(self.stamp)

    def absolute(self) -> "Candidate":
        sides = tuple(file.absolute() for file in self.side_files)
        return replace(self, weights=self.weights and self.weights.absolute(), side_files=sides)


@dataclass(frozen=True)
class Run:
    root: Location  # what paths are relative to
    folder: Location  # where the checkpoints were found
    candidates: list[Candidate]


def find_run(location: Location, options: ReadOptions) -> Run:
    try:
        entry = location.stat()
        search = _Search(location if entry.is_dir else location.parent, options)
        runs = search.given_folder() if entry.is_dir else [search.given_file(entry)]
    except FileNotFoundError:
        raise NoCheckpointsError(
            f"{location} does not exist.", "give the folder that holds the checkpoints."
        ) from None
    except OSError as error:
        raise RunError(
            f"{location} cannot be read: {cause(error)}.", "check the path and your access to it."
        ) from None
    if not runs:
        matching = f" that match --glob {options.glob!r}" if options.glob else ""
        raise NoCheckpointsError(
            f"{location} holds no checkpoints{matching}.",
            "give a folder of .safetensors, .pt, .pth, .bin, .ckpt or .npz files, "
            "or pick files with --glob.",
        )
    if len(runs) > 1:
        listing = "".join(
            f"\n  {run.folder} ({len(run.candidates)} checkpoints)" for run in runs[:20]
        )
        raise RunError(f"{location} holds {len(runs)} runs:{listing}", "give the path of one.")
    return runs[0]


def _weight_files(entries: list[Entry]) -> list[Entry]:
    """One entry for each set of weights: an index or first shard stands for all its shards."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        name = entry.name
        if entry.is_dir or not (name == DISTRIBUTED_INDEX or SUFFIX.search(name)):
            continue
        if name == DISTRIBUTED_INDEX or (name[0] != "." and not NOT_WEIGHTS.search(name)):
            groups[stem(name)].append(entry)
    return [
        min(group, key=lambda e: (bool(SHARD.search(e.name)), ".safetensors" not in e.name, e.name))
        for group in groups.values()
    ]


def _series_name(name: str) -> str:
    """What the checkpoints of one run have in common: their names without the figures."""
    return re.sub(r"[\d\W_]+|nan|inf", "", stem(name).lower())


class _Search:
    def __init__(self, root: Location, options: ReadOptions) -> None:
        self.root, self.options = root, options
        self._listings: dict[Location, list[Entry]] = {root: root.entries()}
        self._sides: dict[Location, list[Entry]] = {}
        self._visited: set[str] = set()

    def given_file(self, entry: Entry) -> Run:
        return Run(self.root, self.root, [self._candidate(entry, entry, [self.root])])

    def given_folder(self) -> list[Run]:
        if self.options.glob:
            found = list(self._glob(self.options.glob.strip("/").split("/"), [self.root]))
            return [Run(self.root, self.root, found)] if found else []
        return self._runs([self.root])

    def _list(self, folder: Location) -> list[Entry]:
        if folder not in self._listings:
            try:
                self._listings[folder] = folder.entries()
            except OSError:  # not ours to read, or deleted since its parent was listed
                self._listings[folder] = []
        return self._listings[folder]

    def _subfolders(self, folder: Location) -> list[Entry]:
        return [
            entry
            for entry in self._list(folder)
            if entry.is_dir and entry.name[0] != "." and entry.name not in NOT_SEARCHED
        ]

    def _first_visit(self, trail: list[Location]) -> bool:
        identity = trail[-1].identity()
        fresh = identity not in self._visited and len(trail) <= FOLDER_DEPTH
        self._visited.add(identity)
        return fresh

    def _runs(self, trail: list[Location]) -> list[Run]:
        """The runs at or beneath the last folder of a trail from the root."""
        folder = trail[-1]
        is_environment = any(entry.name == "pyvenv.cfg" for entry in self._list(folder))
        if not self._first_visit(trail) or (is_environment and len(trail) > 1):
            return []
        files = _weight_files(self._list(folder))
        whole = self._model_in(folder, 0) if any(map(self._is_model_file, files)) else None
        loose = [entry for entry in files if not self._is_model_file(entry)]
        members = [self._candidate(entry, entry, trail) for entry in loose]
        if whole:
            members.append(self._candidate(Entry(folder, True), whole, trail))
        folders = [
            self._candidate(entry, self._model_in(entry.location), trail)
            for entry in self._subfolders(folder)
            if self._is_checkpoint_folder(entry)
        ]
        if any(candidate.weights for candidate in folders):
            members += folders
        if sum(bool(member.stamp) for member in members) > 1:
            return [Run(self.root, folder, self._one_series(folder, members))]

        # A final model or a lone checkpoint gives way to a run beneath it.
        taken = {member.path for member in members}
        beneath = [
            run
            for entry in self._subfolders(folder)
            if self._relative(entry.location) not in taken
            for run in self._runs([*trail, entry.location])
        ]
        numbered = [run for run in beneath if any(c.stamp for c in run.candidates)]
        series = [run for run in numbered if len(run.candidates) > 1]
        if series or not members:
            return numbered or beneath
        lone = whole and not any(candidate.weights for candidate in folders)
        return [Run(self.root, folder, members[-1:] if lone else members)]

    def _is_model_file(self, entry: Entry) -> bool:
        """A file that stands for the folder that holds it."""
        name = stem(entry.name)
        return bool(MODEL_FILE.fullmatch(name) or (RANK.search(name) and not self._labelled(name)))

    @staticmethod
    def _labelled(name: str) -> bool:
        stamp = from_name(name, is_dir=True)
        return stamp.epoch is not None or stamp.step is not None

    def _is_checkpoint_folder(self, entry: Entry) -> bool:
        if self.options.position_regex:
            named = bool(from_regex(self.options.position_regex, self._relative(entry.location)))
        else:
            named = self._labelled(entry.name) or bool(CHECKPOINT_FOLDER.fullmatch(entry.name))
        # A folder such as 4711 or lr3e-4_epochs50 that holds a series is a run, not a checkpoint.
        return named and not self._holds_series(entry.location, 2)

    def _holds_series(self, folder: Location, depth: int) -> bool:
        subfolders = self._subfolders(folder)
        files = [e for e in _weight_files(self._list(folder)) if not self._is_model_file(e)]
        names = [e.name for e in files if from_name(e.name)]
        names += [e.name for e in subfolders if self._labelled(e.name)]
        return len(names) > 1 or (
            depth > 1 and any(self._holds_series(e.location, depth - 1) for e in subfolders)
        )

    def _model_in(self, folder: Location, depth: int = 2) -> Entry | None:
        """The weights of a checkpoint that is a folder."""
        entries = self._list(folder)
        files = _weight_files(entries) + [e for e in entries if e.name == "model_optim_rng.pt"]
        known = [entry for entry in files if self._is_model_file(entry)]
        plain = [entry for entry in files if not nesting.AVERAGED.search(entry.name)] or files
        if found := known or [entry for entry in plain if "model" in entry.name] or plain:
            return min(found, key=lambda entry: (".safetensors" not in entry.name, entry.name))
        subfolders = [e for e in self._subfolders(folder) if not NOT_WEIGHTS.search(e.name)]
        subfolders.sort(key=lambda entry: bool(nesting.AVERAGED.search(entry.name)))
        inner = (self._model_in(entry.location, depth - 1) for entry in subfolders if depth)
        return next(filter(None, inner), None)

    def _relative(self, location: Location) -> str:
        if location == self.root:
            return "."
        return location.path.removeprefix(self.root.path.rstrip("/") + "/")

    def _candidate(self, entry: Entry, weights: Entry | None, trail: list[Location]) -> Candidate:
        path = self._relative(entry.location)
        if self.options.position_regex:
            stamp = from_regex(self.options.position_regex, path)
        elif entry.location == trail[-1]:  # the folder that was asked for, or that holds a run
            name = entry.location.absolute().name
            alone = not any(map(self._is_checkpoint_folder, self._subfolders(entry.location)))
            stamp = from_name(name, True) if alone and self._labelled(name) else Stamp()
        else:
            stamp = from_name(entry.name, entry.is_dir)
        if weights is None:
            return Candidate(path, None, stamp)

        home = trail[-1] if weights is entry else weights.location.parent
        own = [weights]
        if entry.is_dir or weights.name.endswith(SHARD_INDEX) or SHARD.search(weights.name):
            own = [
                e for e in self._list(home) if entry.is_dir or stem(e.name) == stem(weights.name)
            ]
        # The state of a trainer describes one checkpoint; a config describes all beneath it.
        near = [home, entry.location] if entry.is_dir else [home]
        side_files = [
            e.location
            for folder in dict.fromkeys([*near, *reversed(trail)])
            for e in self._side_files(folder)
            if e.name != "trainer_state.json" or (entry.is_dir and folder in near)
        ]
        return Candidate(
            path,
            weights.location,
            stamp,
            version=";".join(f"{e.size}:{e.version}" for e in own if not e.is_dir),
            modified=weights.modified,
            side_files=tuple(side_files),
            ranks=self._ranks(weights, home),
        )

    def _side_files(self, folder: Location) -> list[Entry]:
        if folder not in self._sides:
            self._sides[folder] = [e for e in self._list(folder) if e.name in SIDE_FILES]
        return self._sides[folder]

    def _ranks(self, weights: Entry, home: Location) -> int:
        """How many tensor-parallel ranks saved a part of this checkpoint, each in its own file."""
        for name, folder in ((weights.name, home), (home.name, home.parent)):
            if RANK.search(name):
                shape = RANK.sub("#", name)
                peers = [e.name for e in self._list(folder) if RANK.sub("#", e.name) == shape]
                return max(1, len(peers), int(RANK.findall(name)[0]) + 1)
        return 1

    def _one_series(self, folder: Location, members: list[Candidate]) -> list[Candidate]:
        """The numbered checkpoints, and unnumbered ones such as last.ckpt that may extend them."""
        series: dict[str, list[Candidate]] = defaultdict(list)
        for member in members:
            if member.stamp:
                series[_series_name(_name(member))].append(member)
        for side in (BEST, nesting.AVERAGED):
            main = {k: v for k, v in series.items() if not side.search(_name(v[0]))}
            if len(main) < len(series) and any(len(v) > 1 for v in main.values()):
                series = main
        long = [group for group in series.values() if len(group) > 1]
        if len(long) > 1 and not self.options.position_regex:
            globs = [re.sub(r"\d.*", "*", group[0].path) for group in long]
            listing = "".join(
                f"\n  {g[0].path} … {g[-1].path} ({len(g)} checkpoints)" for g in long
            )
            raise RunError(
                f"{folder} holds {len(long)} series of checkpoints, which may be runs:{listing}",
                f"pick one with --glob, as in --glob '{globs[0]}', or take all with --glob '*'.",
            )
        numbered = _by_varying_number([member for group in series.values() for member in group])
        aside = re.compile(f"{BEST.pattern}|{nesting.AVERAGED.pattern}", re.IGNORECASE)
        return numbered + [m for m in members if not m.stamp and not aside.search(_name(m))]

    def _glob(self, parts: list[str], trail: list[Location]) -> Iterator[Candidate]:
        pattern, *rest = parts
        folder = trail[-1]
        if pattern == "**":
            if self._first_visit(trail):
                yield from self._glob(rest or ["*"], trail)
                for entry in self._subfolders(folder):
                    yield from self._glob(parts, [*trail, entry.location])
            return
        loose = pattern.endswith("*")  # such a pattern also meets logs and optimiser files
        entries = self._list(folder)
        weight_files = _weight_files([e for e in entries if fnmatchcase(e.name, pattern)])
        for entry in (e for e in entries if fnmatchcase(e.name, pattern)):
            if entry.is_dir and rest:
                yield from self._glob(rest, [*trail, entry.location])
            elif entry.is_dir:
                if weights := self._model_in(entry.location):
                    yield self._candidate(entry, weights, trail)
            elif not rest and (entry in weight_files or not (loose or SUFFIX.search(entry.name))):
                candidate = self._candidate(entry, entry, trail)
                if not candidate.stamp and len(trail) > 1 and not self.options.position_regex:
                    candidate = replace(candidate, stamp=from_name(folder.name, True))
                yield candidate


def _name(candidate: Candidate) -> str:
    return candidate.path.rpartition("/")[2]


def _by_varying_number(members: list[Candidate]) -> list[Candidate]:
    """In names such as net_12_d512.pt, the position is the one bare number that varies."""
    numbers = [bare_numbers(_name(m)) for m in members]
    last_is_taken = all(
        n and m.stamp.number == n[-1] for m, n in zip(members, numbers, strict=True)
    )
    if not last_is_taken or len({len(row) for row in numbers}) != 1:
        return members
    varying = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
    if len(varying) != 1:
        return members
    return [replace(m, stamp=Stamp(number=n)) for m, n in zip(members, varying[0], strict=True)]
