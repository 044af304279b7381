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
from extender.kube.client import ApiError
from extender.kube.indexes import name_of
from extender.kube.quantity import format_bytes
from extender.kube.resources import NODES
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
    planner.plan.notes += (
        f"Not checked: {kind}, which you may not list." for kind in survey.unseen
    )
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
    if not (arguments.execute or arguments.cancel):
        plan = await job.plan(await planner_for(inspection, job.command))
        return _not_executed(job, plan, arguments.output)
    api = Api(inspection.client, arguments.timeout, partial(setattr, inspection.progress, "text"))
    run = _Run(job, inspection, api, arguments.output)
    async with api.exclusively(f"extender {job.command} {some_of(job.nodes or ())}".strip()):
        if arguments.cancel:
            return await run.cancel()
        try:
            return await run.execute()
        except (Stuck, ApiError) as error:
            way_on = "The same command resumes, and with --cancel it releases the reserved room."
            raise CommandError(f"{str(error).removesuffix('.')}. {way_on}") from error


class _Run:
    """One command with --execute or --cancel."""

    def __init__(self, job: Job, inspection: Inspection, api: Api, form: str) -> None:
        self._job = job
        self._inspection = inspection
        self._api = api
        self._form = form
        self._executor = Executor(api, job.command, job.nodes, self._replan, _tell)

    async def cancel(self) -> Callable[[], None]:
        released, uncordoned = await self._executor.cancel()
        for node in () if released or uncordoned else self._job.nodes or ():
            if self._job.command == "drain" and not await self._api.get(NODES, node):
                raise CommandError(f"there is no node {node}")
        notes = [*map(_cancelled, released)] or ["Nothing was reserved."]
        notes += (f"Uncordoned: {node}" for node in uncordoned)
        fields = {"cancelled": [*map(_as_json, released)], "uncordoned": uncordoned, "notes": notes}
        return output.answer(self._form, fields, lambda: None)

    async def execute(self) -> Callable[[], None]:
        job, executor = self._job, self._executor
        planner = await planner_for(self._inspection, job.command)
        if unseen := planner.survey.unseen:
            raise CommandError(f"--execute needs permission to list {', '.join(unseen)}")
        # First, since a step that is half done must be finished even if no new plan can be made.
        plan = await self._replan() if await executor.resume() else await job.plan(planner)
        if plan.obstacles:
            return _not_executed(job, plan, self._form, executor.done)
        _tell("Ctrl-C is safe at any point: the same command resumes.")
        await self._run_rounds(plan)
        summary = f"\nDone: {len(executor.done)} step(s)."
        if job.nodes:
            summary += (
                f" The cordon stays until `extender {job.command}` is given --cancel for the same "
                "nodes."
            )
        fields = _fields(job, plan, executor.done, executed=True)
        fields["notes"] = plan.notes if self._form == "json" else []
        return output.answer(self._form, fields, partial(say, summary, "bold"))

    async def _run_rounds(self, plan: Plan) -> None:
        for _ in range(ROUNDS):
            if self._form != "json":
                self._job.show(plan)
                sys.stdout.flush()
            await self._executor.run(plan)
            if self._job.command != "drain":
                return
            plan = await self._replan()
            if plan.obstacles:
                raise Stuck(f"the cluster has changed: {plan.obstacles[0]}.")
            if not plan.steps:
                return
        raise Stuck(
            f"pods keep arriving despite the cordon; next would be to {describe(plan.steps[0])}."
        )

    async def _replan(self) -> Plan:
        async with _another_look(self._inspection) as fresh:
            return await self._job.plan(await planner_for(fresh, self._job.command))


def _cancelled(step: Step) -> str:
    said = f"Cancelled the step to {describe(step)}."
    if step.started:
        said += " It had begun: what has moved stays moved, and a stopped pod is scheduled again."
    return said


def _fields(job: Job, plan: Plan, done: Sequence[Step], *, executed: bool) -> dict[str, Any]:
    return job.fields(plan) | {
        "steps": [*map(_as_json, plan.steps)],
        "obstacles": plan.obstacles,
        "executed": executed,
        "done": [*map(_as_json, done)],
        "notes": plan.notes,
    }


def _not_executed(job: Job, plan: Plan, form: str, done: Sequence[Step] = ()) -> Callable[[], None]:
    fields = _fields(job, plan, done, executed=False)
    show = partial(_show_only, job, plan, resumed=bool(done))
    return output.answer(form, fields, show, status=int(bool(plan.obstacles)))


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
    stuck_pods = {v.volume: pod for pod in plan.pods.values() for v in pod.volumes if not pod.node}
    for _, each in sorted(plan.volumes.items()):
        details = [in_words(list(each.causes)), *each.notes]
        if user := stuck_pods.get(each.volume):  # The pod's row is not repeated.
            details = [n for n in each.notes if n not in user.notes] or [f"see pod {user.pod}"]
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
