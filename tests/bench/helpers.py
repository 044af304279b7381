import asyncio
import sys

from extender.sandbox.process import Process, free_port


async def start_module(name, folder, *arguments):
    """Runs one of the benchmark's own servers, and returns it with its port."""
    port = free_port()
    process = Process(
        name, [sys.executable, "-m", f"tests.bench.{name}", str(port), *arguments], folder
    )
    process.start()

    async def listens():
        try:
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
        except OSError:
            return False
        return True

    await process.wait_until(listens)
    return process, port


def resident_megabytes(pid, field="VmHWM"):
    """The peak by default."""
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return (
            next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 10**6
        )


async def start_fake_api(stack, folder, *counts):
    """Returns its kubeconfig and port."""
    api, port = await start_module("fake_api", folder, *map(str, counts))
    stack.callback(api.kill)
    kubeconfig = folder / f"kubeconfig-{port}"
    kubeconfig.write_text(
        f"clusters: [{{name: c, cluster: {{server: 'http://127.0.0.1:{port}'}}}}]\n"
        "users: []\ncontexts: [{name: c, context: {cluster: c}}]\ncurrent-context: c\n"
    )
    return kubeconfig, port
