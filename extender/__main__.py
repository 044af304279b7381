"""The entry point. It handles signals before it imports anything slow."""

import os
import signal
import sys


def _exit_at_once(number: int, _frame: object) -> None:
    """Being asked to stop is a server's normal end, and cuts any other command short."""
    os._exit(0 if "serve" in sys.argv[1:3] else 128 + number)


def main() -> None:
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, _exit_at_once)
    # The image starts us with SIGTERM blocked, so one that came while Python booted arrives now.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        from extender.cli.main import main as run_command

        run_command()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
