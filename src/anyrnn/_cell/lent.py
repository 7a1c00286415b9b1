"""A cell may keep what it returns, as it would a buffer, and change it when it is next called."""

from collections.abc import Sequence

from torch import Tensor


def own(results: Sequence[Tensor]) -> list[Tensor]:
    return [leaf.clone() for leaf in results]


class Keeper:
    """Keeps the outputs of steps as they were. To copy them all would slow training and grow its tape."""

    def __init__(self) -> None:
        self._first: list[Tensor] = []
        self._uncopied: list[Tensor] = []

    def keep(self, outputs: list[Tensor]) -> list[Tensor]:
        """Copies each, unless it and its like from the first step are fresh."""
        if not self._first:
            self._first = outputs
            return own(outputs)
        kept = []
        for first, output in zip(self._first, outputs):
            if fresh := _is_fresh(output) and _is_fresh(first):
                self._uncopied.append(output)
            kept.append(output if fresh else output.clone())
        return kept

    def require_unchanged(self) -> None:
        if not all(map(_is_fresh, self._uncopied)):
            raise RuntimeError(
                "the cell kept an output and changed it in place at a later step, so y would be wrong; "
                "return a .clone() of a tensor that it keeps"
            )


def _is_fresh(output: Tensor) -> bool:
    """Autograd follows it, and nothing has written to it or detached it since."""
    return output.requires_grad and not output.is_inference() and not output._version
