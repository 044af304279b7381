"""The flags and settings of `extender ironcore`."""

import argparse
import os
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from extender.cli import sources
from extender.cli.setting_types import Duration, Level, Listen, setting

PREFIX = "EXTENDER_IRONCORE_"


class IronCoreSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    listen: Listen = setting("127.0.0.1:8890", "HOST:PORT", "where to serve probes and metrics")
    kubeconfig: Path | None = setting(
        None, "FILE", "instead of $KUBECONFIG, in-cluster credentials or ~/.kube/config"
    )
    lease: str = setting(
        "kube-placement-extender-ironcore",
        "[NAMESPACE/]NAME",
        "the Lease that keeps one instance active",
        pattern=r"^([a-z0-9-]+/)?[a-z0-9][a-z0-9.-]*$",
    )
    lease_duration: Duration = setting(
        "15s", "DURATION", "how long a dead instance keeps the Lease", ge=1, le=3600
    )
    max_cache_age: Duration = setting(
        "60s", "DURATION", "stop placing when cut off from the API server for this long", ge=4
    )
    separate_stocks: bool = setting(
        False, "BOOL", "a pool has hardware of its own for each class, not one host for all"
    )
    log_level: Level = setting("info", "LEVEL", "debug, info, warning or error")


def _run(arguments: argparse.Namespace) -> None:
    settings = sources.load(IronCoreSettings, vars(arguments), os.environ, prefix=PREFIX)
    import_module(f"extender.cli.ironcore.{arguments.command}").run(settings, arguments)


def add_commands(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    serve = commands.add_parser(
        "serve",
        help="give each waiting Machine a pool",
        epilog=sources.epilog(PREFIX),
        allow_abbrev=False,
    )
    sources.add_flags(serve, IronCoreSettings)

    explain = commands.add_parser(
        "explain", help="say which pools can take a Machine, and why not others", allow_abbrev=False
    )
    explain.add_argument("machine", metavar="MACHINE", help="NAME or NAMESPACE/NAME")
    explain.add_argument("--kubeconfig", metavar="FILE")
    explain.add_argument("--context", metavar="NAME")
    explain.add_argument(
        "--separate-stocks", action="store_const", const="true", help="if `serve` has that setting"
    )
    explain.add_argument("-n", "--namespace", metavar="NAME")
    explain.add_argument("-o", "--output", choices=["table", "json"], default="table")
