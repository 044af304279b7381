"""What a caller is told."""

from dataclasses import dataclass, field

from extender.engine.verdicts import Verdict


@dataclass(frozen=True, slots=True)
class Answer:
    node: str
    vmid: int
    storage: str
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What had to be assumed, or looks like a mistake."""
    full_clone: bool | None = None
    """Whether only a full clone of the template ends up on `storage`. None without a template."""

    @property
    def is_repeat(self) -> bool:
        """No node was judged, since the name has a placement or a guest already."""
        return not self.verdicts
