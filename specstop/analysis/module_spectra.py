"""The eigenvalues of a torch module in memory, as a run of one checkpoint."""

from specstop.analysis.spectra import Spectra
from specstop.errors import OptionError
from specstop.hints import flag, named, say
from specstop.options import Module, Options
from specstop.read.checkpoints.numbering import Counters
from specstop.read.checkpoints.saved import SavedCheckpoint
from specstop.read.request import Request
from specstop.read.storage import Location
from specstop.read.weights.live import live_model
from specstop.read.weights.loading import about
from specstop.read.worker import ReadJob, run_jobs


class ModuleSpectra(Spectra):
    def __init__(self, module: Module, request: Request, options: Options) -> None:
        super().__init__(Location(type(module).__name__), request, options)
        if options.work.scheduler or options.work.log:
            raise OptionError(
                say("{} and {} need files.", flag("scheduler"), named("log")),
                "save the model, and give its path.",
            )
        self._module = module

    def refresh(self, growing: bool) -> None:
        with about(self.location):
            model = live_model(self._module, self.options.read)
            targets = self._choose(model.targets)
        self._load(targets, [])
        unsaved = SavedCheckpoint(self.location.path, None, Counters())
        job = ReadJob(unsaved, tuple(targets), model, self.request.everything)
        for batch in run_jobs([job], self.options.read, self.options.work):
            for snapshot in batch:
                self.histories[snapshot.target].add(snapshot)
        for history in self.histories.values():
            history.rebuild()
