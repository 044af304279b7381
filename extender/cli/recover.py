"""`extender recover`."""

import argparse
from collections.abc import Callable

from extender.advice.inspection import Inspection
from extender.cli import moves
from extender.cli.output import say
from extender.errors import CommandError
from extender.moves.plan import Plan
from extender.moves.recover import plan_recovery


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    node, consent = moves.node_name(arguments.node), moves.consent_of(arguments, inspection)
    if arguments.execute and not arguments.node_is_gone:
        raise CommandError(
            f"--execute needs --node-is-gone, your statement that {node} is off and will not come "
            "back. If it still runs its pods, two copies of each would write"
        )

    def show(plan: Plan) -> None:
        say(f"Recovering from the loss of {node}: {moves.summary(plan)}.", "bold")
        moves.show_plan(plan)

    job = moves.Job(
        "recover",
        [node],
        lambda planner: plan_recovery(planner, node, consent),
        lambda plan: {"node": node, **moves.results(plan)},
        show,
    )
    return await moves.perform(job, arguments, inspection)
