"""The eigenvalues of a torch module in memory, as a run of one checkpoint."""

from specstop.analysis.options import Options
from specstop.analysis.request import Request
from specstop.analysis.spectra import Spectra
from specstop.analysis.worker import ReadJob, run_jobs
from specstop.errors import OptionError
from specstop.keywords import Module
from specstop.runs.positions import Counters
from specstop.runs.saved import SavedCheckpoint
from specstop.runs.storage import Location
from specstop.weights.live import live_model
from specstop.weights.loading import about


class ModuleSpectra(Spectra):
    def __init__(self, module: Module, request: Request, options: Options) -> None:
        super().__init__(Location(type(module).__name__), request, options)
        if options.work.scheduler or options.work.log:
            raise OptionError(
                "--scheduler and --log need files.", "save the model, and give its path."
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
