"""The command line. Each command imports what it needs, so that --help stays quick."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from extender import __version__
from extender.cli import move_flags, sources
from extender.cli.settings import Settings
from extender.errors import CommandError

DISTRIBUTION = "kube-placement-extender"
MACHINE_SCHEDULERS = {"ironcore": "place IronCore machines", "proxmox": "place Proxmox VMs"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _serve(arguments: argparse.Namespace) -> None:
    settings = sources.load(Settings, vars(arguments), os.environ)
    from extender.cli.serve import serve

    serve(settings)


def _demo(arguments: argparse.Namespace) -> None:
    try:
        from extender.cli.demo import demo
    except ModuleNotFoundError as error:
        message = f"the demo needs {error.name}: install this package as {DISTRIBUTION}[demo]"
        if error.name == "extender.cli.demo":
            message = "the demo is not in the container image: run `make demo` in a checkout"
        raise CommandError(message) from error
    demo(arguments.bin_dir, keep=arguments.keep)


def _inspect(arguments: argparse.Namespace) -> None:
    # One look makes many objects and frees few, so the collector would only walk them.
    gc.set_threshold(2_000_000)
    from extender.cli.inspection import inspect

    inspect(arguments, partial(import_module(arguments.module).run, arguments))


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text[:10]) <= 10**6):
        raise argparse.ArgumentTypeError("must be a whole number from 1 to 1000000")
    return int(text)


def _add_violations(add: Callable[[str, str], argparse.ArgumentParser]) -> None:
    summary = "list the running pods whose rules no longer hold; exits 1 if there are any"
    violations = add("violations", summary)
    violations.add_argument("-A", "--all-namespaces", action="store_true")
    switches = {
        "--execute": "cure those whose offer says Mediate or Evict, once its grace has passed",
        "--delete-emptydir-data": "evict pods with emptyDir volumes",
        "--exit-zero": "exit 0 even if violations remain, as a CronJob should",
    }
    for flag, meaning in switches.items():
        violations.add_argument(flag, action="store_true", help=meaning)
    violations.add_argument(
        "--max-evictions", type=_positive, default=10, metavar="N", help="in one run (default: 10)"
    )
    violations.add_argument(
        "--timeout",
        type=_positive,
        default=60,
        metavar="SECONDS",
        help="how long to wait for replacements, before leaving them to the next run (default: 60)",
    )


def _add_inspections(commands: "argparse._SubParsersAction[_Parser]") -> None:
    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--kubeconfig", metavar="FILE")
        command.add_argument("--context", metavar="NAME")
        command.add_argument("-n", "--namespace", metavar="NAME")
        command.add_argument("-o", "--output", choices=["table", "json"], default="table")
        command.add_argument(
            "--config", metavar="FILE", help="settings, instead of the installed ones"
        )
        command.add_argument(
            "--provider", dest="providers", action="append", metavar="RULE=HOST:PORT"
        )
        command.add_argument("--headroom", metavar="PERCENT|SIZE", help="instead of the setting")
        command.set_defaults(run=_inspect, module=f"extender.cli.{name}")
        return command

    files: dict[str, Any] = {
        "action": "append",
        "metavar": "FILE",
        "help": "manifests: a file, a directory, or - for stdin; repeatable",
    }

    explain = add("explain", "say where a pod can run, and why not elsewhere")
    which = explain.add_mutually_exclusive_group(required=True)
    which.add_argument("pod", nargs="?", metavar="POD")
    which.add_argument("-f", "--filename", **files)
    fit = add("fit", "say whether all of a release's pods fit, and where; exits 1 if not")
    fit.add_argument("-f", "--filename", required=True, **files)
    for command in (explain, fit):
        command.add_argument("-R", "--recursive", action="store_true", help="read subdirectories")
    move_flags.add_commands(add)
    pending = add("pending", "group the waiting pods by cause")
    pending.add_argument("-A", "--all-namespaces", action="store_true")
    _add_violations(add)
    capacity = add("capacity", "show each pool's used, promised and free space")
    view = capacity.add_mutually_exclusive_group()
    view.add_argument("--by", metavar="LABEL", help="total by a node label, such as zone")
    move_flags.add_survive(view)
    doctor = add("doctor", "check the installation and the cluster")
    doctor.add_argument("--scheduler-config", metavar="FILE", help="instead of the installed one")


def build_parser(chosen: str = "") -> argparse.ArgumentParser:
    """Of the machine schedulers, only the chosen one is loaded."""
    parser = _Parser(
        prog="extender",
        description="A kube-scheduler extender that places pods by their volumes and policies.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="answer kube-scheduler's calls",
        epilog=sources.epilog(),
        allow_abbrev=False,
    )
    sources.add_flags(serve, Settings)
    serve.set_defaults(run=_serve)

    _add_inspections(commands)

    for name, summary in MACHINE_SCHEDULERS.items():
        group = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            import_module(f"extender.cli.{name}.commands").add_commands(group)

    demo = commands.add_parser(
        "demo", help="schedule some pods on a real local control plane", allow_abbrev=False
    )
    demo.add_argument(
        "--keep", action="store_true", help="stay up until Ctrl-C, and print a kubeconfig"
    )
    demo.add_argument(
        "--bin-dir",
        type=Path,
        metavar="FOLDER",
        help="use etcd, kube-apiserver and kube-scheduler from here instead of downloading them",
    )
    demo.set_defaults(run=_demo)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    arguments = build_parser(*argv[:1]).parse_args(argv)
    try:
        arguments.run(arguments)
    except CommandError as error:
        sys.exit(f"extender: {' '.join(str(error).splitlines())}")
