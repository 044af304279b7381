"""The flags of drain, recover and rebalance."""

import argparse
from collections.abc import Callable


def _number(most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := float(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most:g}")
        return value

    return number


def add_survive(capacity: "argparse._MutuallyExclusiveGroup") -> None:
    capacity.add_argument(
        "--survive",
        type=int,
        choices=[1],
        help="instead, name each node whose loss could not be absorbed; exits 1 if there is one",
    )


def add_commands(add: Callable[[str, str], argparse.ArgumentParser]) -> None:
    drain = add("drain", "empty nodes of pods and data; exits 1 if something has nowhere to go")
    drain.add_argument("nodes", nargs="*", metavar="NODE")
    drain.add_argument("-l", "--selector", metavar="LABELS", help="instead of naming the nodes")
    recover = add("recover", "bring back the pods of a node that is NotReady or deleted")
    recover.add_argument("node", metavar="NODE")
    recover.add_argument(
        "--node-is-gone", action="store_true", help="state that it is off and will not come back"
    )
    rebalance = add("rebalance", "bring the fullest pools down, and let waiting pods run")
    rebalance.add_argument(
        "--above",
        type=_number(100),
        default=80,
        metavar="PERCENT",
        help="from where a pool is too full (default: 80)",
    )
    for command in (drain, recover):
        command.add_argument(
            "--rebuild",
            action="append",
            metavar="[NAMESPACE/]CLAIM",
            help="give up this claim's data if it cannot be moved; repeatable",
        )
    for command in (drain, rebalance):
        command.add_argument(
            "--delete-emptydir-data", action="store_true", help="evict pods with emptyDir volumes"
        )
    for command in (drain, recover, rebalance):
        command.add_argument(
            "--timeout",
            type=_number(7 * 24 * 3600),
            default=1800,
            metavar="SECONDS",
            help="stop when one wait takes longer (default: 1800)",
        )
        mode = command.add_mutually_exclusive_group()
        mode.add_argument("--execute", action="store_true", help="carry the plan out, or resume it")
        mode.add_argument(
            "--cancel", action="store_true", help="release an earlier run's reservations and cordon"
        )
        if command is drain:
            mode.add_argument(
                "--reboot", action="store_true", help="leave the data, and say who would be down"
            )
