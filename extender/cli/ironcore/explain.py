"""`extender ironcore explain`."""

import argparse
import asyncio
import time

from extender.cli import logs, output
from extender.cli.ironcore.commands import IronCoreSettings
from extender.cli.output import say
from extender.cli.verdict_table import show_advice, show_verdicts, tally
from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.kube.client import ApiError, CredentialsError, connect
from extender.kube.faults import Faults
from extender.kube.informer import Pacing
from extender.machines.ironcore.fleet import Fleet
from extender.machines.ironcore.records import Machine
from extender.machines.ironcore.rules import Rules


def run(settings: IronCoreSettings, arguments: argparse.Namespace) -> None:
    logs.configure("error")
    try:
        fleet, namespace = asyncio.run(_look(settings, arguments.context))
    except ApiError as error:
        raise CommandError(f"cannot list IronCore's machines and pools: {error}") from error
    except CredentialsError as error:
        raise CommandError(str(error)) from error
    name = arguments.machine.removeprefix("machine/").removeprefix("machines/")
    machine = _find(fleet, name if "/" in name else f"{arguments.namespace or namespace}/{name}")
    rules = Rules(fleet, separate_stocks=settings.separate_stocks)
    decision = rules.decide(machine)
    verdicts, best = rules.verdicts(decision), decision.best(fleet.candidates)
    if arguments.output == "json":
        found = {"machine": machine.key, "pool": machine.pool, "best": best or ""}
        output.print_json(found | {"canRun": bool(best), "verdicts": verdicts})
        return
    where = f" (on {machine.pool})" if machine.pool else " (being deleted)" * machine.deleting
    headline = f"Machine {machine.key}{where}: {tally(verdicts, 'pools')}"
    if best and machine.waiting:
        headline += f", and {best} comes first"
    say(headline + "\n", "bold green" if best else "bold red")
    if not verdicts:
        say("There are no machine pools.")
        return
    show_verdicts(verdicts, "Pools")
    if machine.waiting:
        show_advice(verdicts)


async def _look(settings: IronCoreSettings, context: str | None) -> tuple[Fleet, str]:
    async with connect(settings.kubeconfig, context, as_a_person=True) as client:
        fleet = Fleet(client, Pacing(), time.monotonic, Faults())
        await fleet.cache.fill_once()
        return fleet, client.namespace


def _find(fleet: Fleet, key: str) -> Machine:
    if problem := fleet.machines.unreadable.get(key):
        raise CommandError(f"machine {key} cannot be read: {problem}")
    if machine := fleet.machines.get(key):
        return machine
    hint = suggestion(key, (each.key for each in fleet.machines), 0.85, most=None)
    raise CommandError(f"there is no machine {key}{hint}")
