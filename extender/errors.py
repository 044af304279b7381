"""How a command fails."""


class CommandError(Exception):
    """Ends the command with this one line and a non-zero status."""
