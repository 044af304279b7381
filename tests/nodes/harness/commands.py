"""Runs commands in the checkout as the cluster's administrator."""

import asyncio
import os
import shlex
import subprocess

import orjson

from tests.nodes.harness.layout import ROOT


async def attempt(*command, stdin=None, **environment):
    """Returns the finished process, whatever its status. Stand-ins keep working meanwhile."""
    return await asyncio.to_thread(
        subprocess.run,
        list(map(str, command)),
        input=stdin or "",
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


async def run(*command, **options):
    """Returns the output of a command that must succeed."""
    done = await attempt(*command, **options)
    assert done.returncode == 0, f"{shlex.join(done.args)}\n{done.stdout}{done.stderr}"
    return done.stdout


async def kubectl(*words, **options):
    return await run("kubectl", *words, **options)


async def kubectl_get(*words):
    return orjson.loads(await kubectl("get", *words, "--output=json"))
