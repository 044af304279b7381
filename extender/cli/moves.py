"""What drain, recover and rebalance share: reading the cluster, showing a plan and running it."""

import argparse
import contextlib
import gc
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rich.text import Text

from extender.advice.causes import causes_of, in_words
from extender.advice.inspection import Inspection
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.errors import CommandError
from extender.kube.indexes import name_of
from extender.kube.quantity import format_bytes
from extender.moves.api import Api, Stuck
from extender.moves.drain import Consent
from extender.moves.executor import Executor
from extender.moves.plan import Plan, describe
from extender.moves.planner import Command, Planner
from extender.moves.survey import Survey
from extender.pods.scheduling.assembly import assemble
from extender.pods.volumes.move_records import Step

ROUNDS = 3
"""How often a drain starts again for what has arrived on its nodes meanwhile."""
_STYLES = {
    **dict.fromkeys(["moves", "migrates", "fails-over", "mirrored", "runs"], "green"),
    **dict.fromkeys(["needs-migration", "rebuilds", "given-up", "under-way"], "yellow"),
    **dict.fromkeys(["nowhere", "waits"], "red"),
}


def node_name(argument: str) -> str:
    return argument.removeprefix("node/").removeprefix("nodes/")


def consent_of(arguments: argparse.Namespace, inspection: Inspection) -> Consent:
    named = arguments.rebuild or ()
    claims = {each if "/" in each else f"{inspection.namespace}/{each}" for each in named}
    return Consent(claims, vars(arguments).get("delete_emptydir_data", False))


async def planner_for(inspection: Inspection, command: Command) -> Planner:
    """It takes over the inspection's service, whose stores must still be empty."""
    simulation, survey = Simulation(inspection), Survey(inspection.client)
    await simulation.fill()
    await survey.fill()
    inspection.progress.text = "planning"
    planner = Planner(simulation, survey, lambda verdict: causes_of(verdict, simulation), command)
    planner.plan.notes += simulation.notes
    planner.plan.notes += (f"Not checked: {kind}, which we may not list." for kind in survey.unseen)
    return planner


@dataclass(frozen=True, slots=True)
class Job:
    command: Command
    nodes: Sequence[str] | None
    plan: Callable[[Planner], Awaitable[Plan]]
    fields: Callable[[Plan], dict[str, Any]]
    """The command's own part of the JSON."""
    show: Callable[[Plan], None]


async def perform(
    job: Job, arguments: argparse.Namespace, inspection: Inspection
) -> Callable[[], None]:
    async def replan() -> Plan:
        async with _another_look(inspection) as fresh:
            return await job.plan(await planner_for(fresh, job.command))

    api = Api(inspection.client, arguments.timeout, partial(setattr, inspection.progress, "text"))
    executor = Executor(api, job.command, job.nodes, replan, _tell)
    if arguments.cancel:
        released = await executor.cancel()
        notes = [f"Released: {describe(step)}" for step in released] or ["Nothing was reserved."]
        fields = {"cancelled": [*map(_as_json, released)], "notes": notes}
        return output.answer(arguments.output, fields, lambda: None)

    planner = await planner_for(inspection, job.command)
    if arguments.execute and planner.survey.unseen:
        raise CommandError(f"--execute needs permission to list {', '.join(planner.survey.unseen)}")
    plan = await job.plan(planner)
    try:
        if arguments.execute and await executor.resume():
            plan = await replan()
        fields = job.fields(plan) | {
            "steps": [*map(_as_json, plan.steps)],
            "obstacles": plan.obstacles,
            "executed": arguments.execute and not plan.obstacles,
            "notes": plan.notes,
        }
        if not fields["executed"]:
            show = partial(_show_only, job, plan, resumed=bool(executor.done))
            return output.answer(arguments.output, fields, show, status=int(bool(plan.obstacles)))
        if arguments.output != "json":
            job.show(plan)
            sys.stdout.flush()
        _tell("Ctrl-C is safe at any point: the same command resumes.")
        await _execute(job, executor, plan, replan)
    except Stuck as error:
        way_on = "The same command resumes, and with --cancel it releases the reserved room."
        raise CommandError(f"{error} {way_on}") from error
    done = f"\nDone: {len(executor.done)} step(s)."
    if job.command == "drain":
        done += " The cordon stays until `extender drain` is given --cancel for the same nodes."
    fields["notes"] = [] if arguments.output != "json" else plan.notes
    return output.answer(arguments.output, fields, partial(say, done, "bold"))


async def _execute(
    job: Job, executor: Executor, plan: Plan, replan: Callable[[], Awaitable[Plan]]
) -> None:
    for _ in range(ROUNDS):
        await executor.run(plan)
        if job.command != "drain":
            return
        plan = await replan()
        if plan.obstacles:
            raise Stuck(f"the cluster has changed: {plan.obstacles[0]}.")
        if not plan.steps:
            return
    raise Stuck(
        f"pods keep arriving despite the cordon; next would be to {describe(plan.steps[0])}."
    )


@contextlib.asynccontextmanager
async def _another_look(inspection: Inspection) -> AsyncIterator[Inspection]:
    service = assemble(inspection.client, inspection.service.context.options)
    try:
        yield replace(inspection, service=service)
    finally:
        await service.policies.close()
        del service
        gc.collect(1)  # `inspect` has all but turned the collector off, for one look.


def _tell(words: str) -> None:
    erase_progress = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(erase_progress + text(words).plain, file=sys.stderr, flush=True)


def _as_json(step: Step) -> dict[str, Any]:
    return {
        "action": step.action,
        "from": step.source,
        "to": step.target,
        "pods": [each.pod for each in step.pods],
        "claims": [each.claim for each in step.volumes],
    }


def _show_only(job: Job, plan: Plan, *, resumed: bool) -> None:
    job.show(plan)
    if plan.obstacles:
        say("\nThis cannot be carried out:", "bold red")
        say("\n".join(f"  {each}" for each in plan.obstacles))
    say("\nNothing else was changed." if resumed else "\nNothing was changed.", "bold")


def show_plan(plan: Plan) -> None:
    pods = output.table("Pod", "Outcome", "Node", "Details")
    for _, pod in sorted(plan.pods.items()):
        details = [in_words(list(pod.causes)), *pod.notes]
        if pod.nodes_with_room:
            names = ", ".join(f"{name_of(v.claim)} ({format_bytes(v.size)})" for v in pod.volumes)
            details.insert(0, f"migrate {names}; room on {some_of(pod.nodes_with_room)}")
        pods.add_row(text(pod.pod), _outcome(pod.outcome), text(pod.node or ""), _lines(details))
    volumes = output.table("Claim or volume", "Size", "On", "Outcome", "To", "Details")
    explained = {v.volume for pod in plan.pods.values() for v in pod.volumes if not pod.node}
    for _, each in sorted(plan.volumes.items()):
        details = [] if each.volume in explained else [in_words(list(each.causes)), *each.notes]
        where = (text(each.node), _outcome(each.outcome), text(each.to or ""))
        name, size = text(each.claim or each.volume), format_bytes(each.size)
        volumes.add_row(name, size, *where, _lines(details))
    for table in (pods, volumes):
        if table.row_count:
            output.console().print("", table)
    if plan.steps:
        say("\n" + "\n".join(f"{at}. {describe(step)}" for at, step in enumerate(plan.steps, 1)))


def _outcome(outcome: str) -> Text:
    return text(outcome, _STYLES.get(outcome, ""))


def _lines(details: Sequence[str]) -> Text:
    return text("\n".join(filter(None, details)))


def results(plan: Plan) -> dict[str, Any]:
    return {
        "pods": [each for _, each in sorted(plan.pods.items())],
        "volumes": [each for _, each in sorted(plan.volumes.items())],
    }


def summary(plan: Plan) -> str:
    counts = Counter(each.outcome for each in plan.pods.values())
    pods = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    return (
        f"{pods or 'no pods'}; {len(plan.volumes) or 'no'} volume{'s' * (len(plan.volumes) != 1)}"
    )
