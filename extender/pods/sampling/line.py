"""The pods whose node is ours alone to choose, as they stand in kube-scheduler's queue."""

HEAD_START = 8
"""kube-scheduler would get to so many before a write does."""
REACH = 32
"""How far down the queue nominations go. Each keeps CPU and room from other pods meanwhile."""


class Line:
    def __init__(self) -> None:
        self._front: dict[str, None] = {}
        """Those that have had their turn, and that kube-scheduler has yet to try."""
        self._rest: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._rest)

    def join(self, key: str) -> None:
        self._rest[key] = None

    def leave(self, key: str) -> None:
        self._front.pop(key, None)
        self._rest.pop(key, None)

    @property
    def runs_low(self) -> bool:
        """Writes cost less together, so the front is filled when half of its nominees are gone."""
        return bool(self._rest) and len(self._front) <= (HEAD_START + REACH) // 2

    @property
    def first(self) -> str:
        """Of those that have not had their turn, if it is within reach."""
        return next(iter(self._rest), "") if len(self._front) < REACH else ""

    def advance(self) -> bool:
        """The first has its turn. Returns whether a write would come in time for it."""
        key = self.first
        del self._rest[key]
        self._front[key] = None
        return len(self._front) > HEAD_START
