"""`extender violations`."""

import argparse
import contextlib
import gc
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from extender.advice.causes import causes_of, in_words
from extender.advice.inspection import Inspection
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.moves import planner_for
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.errors import CommandError
from extender.kube.client import ApiError
from extender.kube.indexes import namespace_of
from extender.kube.resources import PODS
from extender.moves.api import Api, Stuck
from extender.moves.cures import Cures, Done, Run
from extender.moves.eviction_log import CONFIG_MAP, Eviction, EvictionLog
from extender.moves.replacements import Replacements
from extender.moves.restraint import Restraint, members_of, why_not_back
from extender.moves.turnbuckle import find_descheduler
from extender.moves.violations import Unknown, ViolatingPod, unknown_pods, violating_pods
from extender.pods.scheduling.assembly import assemble

MOST_ROWS = 200
MOST_CAUSES = 5


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    namespace = "" if arguments.all_namespaces else inspection.namespace
    api = Api(inspection.client, arguments.timeout, partial(setattr, inspection.progress, "text"))
    this_run, notes = Run(arguments.delete_emptydir_data, arguments.max_evictions), list[str]()
    with _unless_forbidden("whether Turnbuckle's descheduler runs", notes, arguments.execute):
        if rival := await find_descheduler(inspection.client):
            this_run.standing_back = f"it is left to Turnbuckle's descheduler, {rival}"
            notes.append(f"--execute stands back while Turnbuckle's descheduler runs: {rival}.")
    acting = arguments.execute and not this_run.standing_back
    async with contextlib.AsyncExitStack() as stack:
        if acting:  # Or it could evict one member while a drain stops another.
            await stack.enter_async_context(api.exclusively("extender violations"))
        stack.enter_context(_telling_on_failure(this_run.done))
        while True:
            async with _look(inspection, api, this_run, namespace, notes, acting=acting) as cures:
                if not (evictions := await cures.carry_out() if acting else []):
                    pods, unknown = await violating_pods(cures), unknown_pods(cures.report)
                    notes += cures.planner.plan.notes if pods else ()
                    break
            with contextlib.suppress(Stuck):  # The log has them, and holds back what must wait.
                await api.wait(partial(_why_not_back, api, evictions))
            options = inspection.service.context.options
            inspection = replace(inspection, service=assemble(inspection.client, options))
            del cures
            gc.collect()  # `inspect` has all but turned the collector off, for one look.
    fields = {"pods": pods, "unknown": unknown, "actions": this_run.done, "notes": notes}
    show = partial(_show, namespace, pods, unknown, this_run.done, executed=arguments.execute)
    status = this_run.failed or (bool(pods) and not arguments.exit_zero)
    return output.answer(arguments.output, fields, show, status=int(status))


@contextlib.contextmanager
def _telling_on_failure(done: list[Done]) -> Iterator[None]:
    try:
        yield
    except (ApiError, CommandError) as error:
        if not done:
            raise
        actions = ", ".join(f"{each.action} {each.pod}" for each in done)
        raise CommandError(f"{error}. Done before that: {actions}") from error


@contextlib.contextmanager
def _unless_forbidden(what: str, notes: list[str], needed: bool) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        if needed:
            raise CommandError(f"--execute needs to know {what}: {error}") from error
        notes.append(f"Not checked: {what}, which you may not read.")


@contextlib.asynccontextmanager
async def _look(
    inspection: Inspection, api: Api, run: Run, namespace: str, notes: list[str], *, acting: bool
) -> AsyncIterator[Cures]:
    """Reads the cluster into the inspection's service, whose stores must still be empty."""
    client, log = inspection.client, EvictionLog(inspection.client)
    with _unless_forbidden(f"the earlier evictions in ConfigMap {CONFIG_MAP}", notes, acting):
        await log.load(create=acting)
    service = inspection.service
    # A rule that fails open lets a pod be placed, but does not show that a node is better.
    service.context.options = replace(service.context.options, fail_open_rules=frozenset())
    try:
        planner = await planner_for(inspection, "rebalance")
        if acting and planner.survey.unseen:
            kinds = ", ".join(planner.survey.unseen)
            raise CommandError(f"--execute needs permission to list {kinds}")
        inspection.progress.text = "judging the running pods"
        report, now = await service.policies.judge_running(namespace), await client.time()
        restraint = Restraint(planner, report, log, now)
        await restraint.review(namespace, save=acting)
        simulation = planner.simulation
        assert isinstance(simulation, Simulation)
        replacements = Replacements(planner, lambda verdict: causes_of(verdict, simulation))
        yield Cures(run, api, planner, report, replacements, restraint, log, now)
    finally:
        await service.policies.close()


async def _why_not_back(api: Api, evictions: Sequence[Eviction]) -> str:
    for each in evictions:
        members = members_of(each, await api.list(PODS, namespace_of(each.pod)))
        if why := why_not_back(each, members, each.at):
            return why
    return ""


def _show(
    namespace: str,
    pods: list[ViolatingPod],
    unknown: list[Unknown],
    done: list[Done],
    *,
    executed: bool,
) -> None:
    for each in done:
        say(f"{each.pod}: {each.details}.", "green")
    if pods:
        subject = "1 pod violates its" if len(pods) == 1 else f"{len(pods)} pods violate their"
        say("\n" * bool(done) + f"{subject} rules.\n", "bold")
        _show_pods(pods, "Why it stays" if executed else "What --execute would do")
    else:
        where = f" in {namespace}; -A looks in all namespaces" if namespace else ""
        say("\n" * bool(done) + f"No running pod violates its rules{where}.")
    if unknown:
        say(f"\n{len(unknown)} pod(s) could not be judged in full:", "bold")
        causes = Counter(reason for each in unknown for reason in each.reasons)
        for reason, count in causes.most_common(MOST_CAUSES):
            say(f"  {count}: {reason}")


def _show_pods(pods: list[ViolatingPod], last_heading: str) -> None:
    table = output.table("Pod", "Node", "Violation", "Nodes that would cure it", last_heading)
    for each in pods[:MOST_ROWS]:
        violations = "\n".join(one.message for one in each.violations)
        nodes = some_of(each.nodes) if each.nodes else f"none\n{in_words([*each.causes])}".strip()
        action = each.why_not if each.action == "none" else each.action
        table.add_row(*map(text, (each.pod, each.node, violations, nodes, action)))
    if len(pods) > MOST_ROWS:
        table.add_row(f"{len(pods) - MOST_ROWS} more", "", "-o json has each")
    output.console().print(table)
