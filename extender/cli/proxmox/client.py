"""`extender proxmox place`, `release` and `list`."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator

import aiohttp

from extender.cli import logs, output
from extender.cli.output import say, text
from extender.cli.proxmox.files import secret, trusting
from extender.cli.proxmox.remote import Remote
from extender.cli.proxmox.serve import service_of
from extender.cli.proxmox.settings import ProxmoxSettings
from extender.cli.verdict_table import show_advice, show_verdicts, tally
from extender.errors import CommandError
from extender.kube.fields import FieldError
from extender.machines.proxmox.errors import BadField, Refused, Unavailable
from extender.machines.proxmox.request import Request, fields_in, read_request
from extender.machines.proxmox.service import ProxmoxService
from extender.server.placements import answer_body, refusal_body
from extender.yaml_files import read_file

Service = ProxmoxService | Remote

_FULL_CLONE = " (the clone must be full: pass full=1 with the storage)"
_LINKED_CLONE = " (a linked clone will do: pass the storage only with full=1)"


def run(settings: ProxmoxSettings, arguments: argparse.Namespace) -> None:
    logs.configure("warning")
    try:
        asyncio.run(_run(settings, arguments))
    except (BadField, Unavailable) as error:
        raise CommandError(str(error)) from error
    except FieldError as error:
        raise CommandError(f"{settings.server} is not `extender proxmox serve`: {error}") from error


async def _run(settings: ProxmoxSettings, arguments: argparse.Namespace) -> None:
    request = _request(arguments) if arguments.command == "place" else None
    async with _service(settings, arguments) as service:
        if request:
            await _place(service, request, arguments.output, arguments.dry_run)
        elif arguments.command == "release":
            await service.release(arguments.name, arguments.cluster)
        else:
            await _list(service, arguments.cluster, arguments.output)


@contextlib.asynccontextmanager
async def _service(
    settings: ProxmoxSettings, arguments: argparse.Namespace
) -> AsyncIterator[Service]:
    if arguments.url and settings.server:
        raise CommandError("--url would bypass the holds of the server that is set; give only one")
    if arguments.maintenance_nodes and settings.server:
        raise CommandError("--maintenance-nodes is the server's setting; give it to `serve`")
    if settings.server:
        token = secret(settings.bearer_token, settings.bearer_token_file, "the bearer token")
        async with aiohttp.ClientSession() as session:
            yield Remote(session, settings.server, token, trusting(settings.server_ca_file))
    elif settings.by_cluster():
        async with service_of(settings) as service:
            yield service
    else:
        raise CommandError("give --server to ask a running server, or --url to ask Proxmox itself")


def _request(arguments: argparse.Namespace) -> Request:
    keys = (str(each.alias) for each in Request.model_fields.values())
    flags = {key: vars(arguments)[f"request.{key}"] for key in keys}
    flags["name"] = flags["name"] or arguments.name
    fields = {k: ",".join(v) if type(v) is list else v for k, v in flags.items() if v is not None}
    if arguments.output == "terraform" and not flags["name"] and not sys.stdin.isatty():
        fields = fields_in(read_file("-", "Terraform's query")) | fields
    return read_request(fields)


async def _place(service: Service, request: Request, form: str, dry_run: bool) -> None:
    try:
        answer = await service.place(request, dry_run=dry_run)
    except Refused as refused:
        body = refusal_body(refused)
        if form == "json":
            output.print_json(body)
        elif form == "table" and refused.verdicts:
            show_verdicts(refused.verdicts, most_rows=None)
            show_advice(refused.verdicts)
            raise CommandError(str(refused)) from refused
        reasons = "; ".join(f"{node}: {reason}" for node, reason in body["nodes"].items())
        raise CommandError(f"{refused} ({reasons})" if reasons else str(refused)) from refused
    for note in answer.notes if form != "json" else ():
        print(f"note: {text(note).plain}", file=sys.stderr)
    if form == "terraform":  # Its external data source takes only strings.
        result = {"node": answer.node, "vmid": str(answer.vmid), "storage": answer.storage}
        if answer.full_clone is not None:
            result["fullClone"] = str(answer.full_clone).lower()
        output.print_json(result)
    elif form == "json":
        output.print_json(answer_body(answer, explained=dry_run))
    else:
        where = f"node {answer.node}, vmid {answer.vmid}, storage {answer.storage}"
        if answer.full_clone is not None:
            where += _FULL_CLONE if answer.full_clone else _LINKED_CLONE
        if dry_run and not answer.is_repeat:
            say(f"{request.name} would get {where}; {tally(answer.verdicts)}\n", "bold green")
            show_verdicts(answer.verdicts, most_rows=None)
        else:
            say(f"{request.name}{' already has' if dry_run else ':'} {where}")


async def _list(service: Service, cluster: str | None, form: str) -> None:
    placements = await service.placements(cluster)
    if form == "json":
        output.print_json({"placements": placements})
        return
    table = output.table("Name", "Cluster", "Node", "vmid", "Storage", "State", "Held until")
    for each in placements:
        keys = "name", "cluster", "node", "vmid", "storage", "state", "heldUntil"
        table.add_row(*(text(str(each.get(key) or "")) for key in keys))
    output.console().print(table)
