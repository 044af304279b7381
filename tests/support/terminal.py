import asyncio
import os
import subprocess
import sysconfig

from tests.support.kubectl import MANIFESTS


def terminal(plane, *folders):
    """Runs a command as a person does, in a checkout and with the administrator's kubeconfig."""

    async def run(*arguments, stdin=None, command=("extender",)):
        path = [sysconfig.get_path("scripts"), plane.programs, *folders, os.environ["PATH"]]
        environment = {"PATH": os.pathsep.join(map(str, path)), "KUBECONFIG": str(plane.kubeconfig)}
        return await asyncio.to_thread(
            subprocess.run,
            [*command, *arguments],
            input=stdin,
            env={**os.environ, **environment},
            cwd=MANIFESTS.parent,
            capture_output=True,
            text=True,
        )

    return run
