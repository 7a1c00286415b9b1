"""What the bounded run asks of a backend, or of the reference loop."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from anyrnn._batch.segments import Costs, Segment
from anyrnn._codegen.backend import Sums
from anyrnn._run.autograd import CallTensors
from anyrnn._run.executor import Executor

# What a tensor takes beside its elements.
TENSOR_BYTES = 512


class Checkpoint(NamedTuple):
    state: list[Tensor]
    cell_state: Any = None  # all else that the steps from here on depend on


@dataclass
class Backward:
    """The gradients, as backward passes from segment to segment."""

    outputs: list[Tensor | None]
    state: list[Tensor | None]
    inputs: dict[int, Tensor]  # of the sequences in `x` that need one, to be filled in
    leaf_bytes: int  # of the largest tape
    weights: Sums = field(default_factory=Sums)
    constants: Sums = field(default_factory=Sums)  # by position among the inputs
    initial: Sums = field(default_factory=Sums)
    carried: Any = None  # the engine's own


class Engine(Protocol):
    costs: Costs
    weights: list[Tensor]
    executor: Executor | None  # None if it is the cell itself that runs
    free_tokens: int  # so many can be advanced over at once, in memory that does not count

    def begin(self, state: list[Tensor]) -> Checkpoint: ...

    def advance(
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor] | None
    ) -> Checkpoint:
        """Forward gives `outputs`, which is at first an empty list, to be filled with whole sequences."""

    def finish(
        self, given: CallTensors, segment: Segment, start: Checkpoint, outputs: list[Tensor], leaf_bytes: int
    ) -> Checkpoint:
        """Advances over forward's last leaf, whose tape may be kept for the first `reverse`."""

    def reverse(self, given: CallTensors, segment: Segment, start: Checkpoint, back: Backward) -> None: ...

    def again(self, given: CallTensors, start: Checkpoint) -> list[Tensor]:
        """The outputs and the final state, with an ordinary graph from the given tensors."""
