"""The exception that ends a dry run."""

from fused_ops.replay.trace import GraphBreak


class Stop(BaseException):
    """Carries a graph break out through the user's code, past any `except Exception`."""

    def __init__(self, graph_break: GraphBreak) -> None:
        super().__init__(str(graph_break))
        self.graph_break = graph_break
