"""Whether epochs are long enough to repay a look at the whole data set."""

# What these cost for each graph, where PyG's loader takes 1 to collate it.
_COST_OF_CHECKING, _COST_OF_PACKING = 1 / 32, 3 / 4


class Payoff:
    """A script may draw one batch and begin again, as from a replay buffer. After a few such
    epochs the pack is set aside, and is tried again at ever longer intervals."""

    def __init__(self) -> None:
        self.served = 0  # graphs, in the current epoch
        self._cost = 0.0  # of the last look
        self._losses = 0  # epochs in a row that did not repay it

    def begin_epoch(self) -> bool:
        """Returns whether this one should use the pack."""
        self._losses = self._losses + 1 if self.served < self._cost else 0
        self.served = 0
        return self._losses.bit_count() <= 1

    def charge(self, graphs: int, packed: bool) -> None:
        self._cost = graphs * (_COST_OF_PACKING if packed else _COST_OF_CHECKING)
