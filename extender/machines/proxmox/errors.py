"""The ways in which a request for a placement fails."""

from collections.abc import Sequence

from extender.engine.verdicts import Verdict


class BadField(Exception):
    """The request is wrong."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.field = field


class Refused(Exception):
    """The request is sound, but cannot be met now."""

    def __init__(self, message: str, verdicts: Sequence[Verdict] = ()) -> None:
        super().__init__(message)
        self.verdicts = list(verdicts)


class Unavailable(Exception):
    """Proxmox or the state file cannot be read."""


class HiddenGuest(Unavailable):
    """Also raised, by chance, for a guest that was created between two of our calls."""

    def __init__(self, vmid: int) -> None:
        super().__init__(f"guest {vmid} exists but is not listed: {lacking('VM.Audit')}")


def lacking(privilege: str) -> str:
    return (
        f"the API token lacks {privilege}; grant PVEAuditor on / to its user, "
        "and to the token too if it is privilege-separated"
    )
