"""The flags of `extender proxmox`."""

import argparse
import os

from extender.cli import sources
from extender.cli.proxmox import client, serve
from extender.cli.proxmox.settings import PREFIX, ProxmoxSettings
from extender.machines.proxmox.request import Request

_FOR_SERVE = {"listen", "tls_cert_file", "tls_key_file", "log_level"}
_FOR_CLIENTS = {"server", "server_ca_file"}


def _run(arguments: argparse.Namespace) -> None:
    flags = vars(arguments)
    # A flag beats a token from elsewhere, as it does any other setting.
    flags |= {name: "" for name in ("token", "bearer_token") if flags[f"{name}_file"]}
    settings = sources.load(ProxmoxSettings, flags, os.environ, prefix=PREFIX)
    (serve if arguments.command == "serve" else client).run(settings, arguments)


def add_commands(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def add(name: str, summary: str, without: set[str]) -> argparse.ArgumentParser:
        epilog = sources.epilog(PREFIX)
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        sources.add_flags(command, ProxmoxSettings, without)
        return command

    add("serve", "answer requests for placements over HTTP", _FOR_CLIENTS)

    # Here --allowed-nodes is the request's, which replaces the cluster's.
    place = add("place", "say where a VM should go, and hold it", {*_FOR_SERVE, "allowed_nodes"})
    request = place.add_argument_group("the request")
    request.add_argument("name", nargs="?", metavar="NAME", help="the same as --name")
    for name, field in Request.model_fields.items():
        request.add_argument(
            sources.flag_of(name, field),
            dest=f"request.{field.alias}",
            action="append" if name in ("apart", "together", "ha_rules") else "store",
            metavar=field.title,
            help=field.description,
        )
    place.add_argument("--dry-run", action="store_true", help="explain every node; hold nothing")
    place.add_argument(
        "-o",
        "--output",
        choices=["table", "json", "terraform"],
        default="table",
        help="terraform also reads the request from standard input, unless a name is given",
    )

    release = add("release", "forget a placement, and end its hold", _FOR_SERVE)
    release.add_argument("name", metavar="NAME")
    listing = add("list", "list the placements", _FOR_SERVE)
    listing.add_argument("-o", "--output", choices=["table", "json"], default="table")
    for command in (release, listing):
        command.add_argument("--cluster", metavar="NAME")
