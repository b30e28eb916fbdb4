"""The running mean of a live model's weights, in the CPU's memory."""

from typing import Any

from specstop.averaging.mean import Member, plan_mean
from specstop.errors import OptionError
from specstop.live.notices import warn
from specstop.live.running_mean import Part, RunningMean
from specstop.read.formats.tensor import in_memory
from specstop.rules.replay import Replay

Tensors = dict[str, Any]


class MemoryMean(RunningMean[Tensors]):
    """It holds the trained parameters and the buffers, in float32 or wider."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = module
        if factor := next((k for k, _ in module.named_parameters() if ".lora_" in k), None):
            raise OptionError(
                f"the model has LoRA factors, such as {factor!r}, whose mean has a higher rank.",
                "save the adapters and run `specstop average`, or use a callback.",
            )

    def _changing(self) -> dict[str, tuple[str, Any]]:
        """For each key, the first key of the same tensor, and that tensor."""
        frozen = {id(weight) for weight in self._module.parameters() if not weight.requires_grad}
        known = self.parts[-1].weights if self.parts else {}  # these may have been frozen since
        first: dict[int, str] = {}
        return {
            key: (first.setdefault(id(tensor), key), tensor)
            for key, tensor in self._module.state_dict(keep_vars=True).items()
            if (id(tensor) not in frozen or key in known) and hasattr(tensor, "detach")
        }

    def add(self, time: float, replay: Replay) -> None:
        """Weights that hold NaN are passed over."""
        changing = dict(self._changing().values())
        shapes = {key: tuple(tensor.shape) for key, tensor in changing.items()}
        if self.parts and shapes != {k: tuple(t.shape) for k, t in self.parts[-1].weights.items()}:
            self.parts = []  # what a newly trained tensor was before is not known
            warn("other tensors train than before, so the mean starts again from here.")
        if (gap := self._make_room(time, replay)) is None:
            return
        weights = {key: _copy(tensor) for key, tensor in changing.items()}
        if not any(tensor.isnan().any() for tensor in weights.values()):
            self.parts.append(Part((time,), (gap,), weights))

    def _merged(
        self, earlier: Part[Tensors], later: Part[Tensors], best: float | None
    ) -> Part[Tensors]:
        merged = {}
        for key in list(later.weights):  # a tensor at a time, so that there is no fifth copy
            merged[key] = _mean([earlier, later], key)
            del earlier.weights[key], later.weights[key]
        return Part(earlier.times + later.times, earlier.gaps + later.gaps, merged)

    def result(self, replay: Replay) -> Tensors:
        """The model's state dict with the mean in it."""
        parts = list(self.chosen(replay)[1])
        state: Tensors = self._module.state_dict()
        for key, (first, tensor) in self._changing().items():
            if first in parts[-1].weights:
                state[key] = _mean(parts, key).to(tensor.dtype) if key == first else state[first]
        return state

    def state(self) -> list[dict[str, Any]]:
        return [
            {"times": list(part.times), "gaps": list(part.gaps), "weights": dict(part.weights)}
            for part in self.parts
        ]

    def restore(self, state: list[dict[str, Any]]) -> None:
        self._restore(
            [
                (
                    part["times"],
                    part.get("gaps", ()),
                    {k: t.cpu() for k, t in part["weights"].items()},
                )
                for part in state
            ]
        )


def _copy(tensor: Any) -> Any:
    whole = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()
    copy = whole.to("cpu", copy=True)
    return copy.float() if copy.is_floating_point() and copy.element_size() < 4 else copy


def _mean(parts: list[Part[Tensors]], key: str) -> Any:
    last = parts[-1].weights[key]
    if not last.is_floating_point():
        return last.clone()
    members = [
        Member("the model", {key: in_memory(p.weights[key].numpy())}, sum(p.gaps)) for p in parts
    ]
    return last.new_tensor(plan_mean(members, key, members[-1].tensors[key].dtype).computed())
