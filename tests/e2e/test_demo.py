import asyncio
import os
import re
import signal
import subprocess
import sys
import sysconfig
import zipfile
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
AVOID_NODE_C = (
    's/"pluginConfig":./&{"name":"NodeAffinity","args":{"addedAffinity":'
    '{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchFields":'
    '[{"key":"metadata.name","operator":"NotIn","values":["node-c"]}]}]}}}},/'
)


@pytest.fixture
def start_demo(programs, tmp_path):
    """Runs the demo in `tmp_path`, which also takes its temporary files."""
    started = []

    async def start(*flags, python=(), **environment):
        demo = await asyncio.create_subprocess_exec(
            *(sys.executable, *python, "-m", "extender", "demo", f"--bin-dir={programs}", *flags),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path), **environment},
        )
        started.append(demo)
        return demo

    yield start
    for demo in started:
        if demo.returncode is None:
            demo.kill()


def leftovers(folder):
    commands = subprocess.run(["cat", *Path("/proc").glob("*/cmdline")], capture_output=True).stdout
    running = os.fsencode(folder / "extender-demo-") in commands
    return [*folder.glob("extender-demo-*"), *(["a process"] if running else [])]


async def test_it_runs_from_a_wheel_and_prints_what_the_readme_shows(start_demo, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "installed")
    # Without the site module, the checkout's editable install is out of sight.
    path = os.pathsep.join([str(tmp_path / "installed"), sysconfig.get_path("purelib")])
    demo = await start_demo(python=["-S"], PYTHONPATH=path)
    output = (await demo.communicate())[0].decode()
    assert demo.returncode == 0, output
    assert "\n".join(map(str.rstrip, output.splitlines())) in (ROOT / "README.md").read_text()
    assert leftovers(tmp_path) == []


async def test_a_kept_demo_runs_the_readme_s_commands_until_ctrl_c(start_demo, programs, tmp_path):
    demo = await start_demo("--keep")
    output = (await demo.stdout.readuntil(b"get pods")).decode()
    kubeconfig = Path(re.search(r"KUBECONFIG=(\S+)", output)[1])
    assert "https://127.0.0.1:" in kubeconfig.read_text()
    assert "a process" in leftovers(tmp_path)

    async def run(*command):
        process = await asyncio.create_subprocess_exec(
            *command, f"--kubeconfig={kubeconfig}", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        said = (await process.communicate())[0].decode()
        assert process.returncode == 0, said
        return said

    extender, kubectl = partial(run, sys.executable, "-m", "extender"), programs / "kubectl"
    assert "the cluster of `extender demo`" in await extender("doctor")
    await run(kubectl, "delete", "volumesnapshot", "hourly")
    assert "3 of 3 pods fit" in await extender("fit", "-f", ROOT / "docs/examples/database.yaml")
    assert "Done: 1 step" in await extender("drain", "node-e", "--execute", "--timeout=60")
    await run(kubectl, "wait", "--for=condition=Ready", "pod/billing", "pod/moving")
    await run(kubectl, "wait", "--for=delete", "localvolumesnapshot/snapcontent-hourly")
    demo.send_signal(signal.SIGINT)
    assert (await demo.wait(), leftovers(tmp_path)) == (0, [])


async def test_ctrl_c_midway_cleans_up(start_demo, tmp_path):
    demo = await start_demo()
    await demo.stdout.readuntil(b"Stand-in")
    demo.send_signal(signal.SIGINT)
    assert (await demo.wait(), leftovers(tmp_path)) == (130, [])


@pytest.mark.parametrize(
    ("sabotage", "ending"),
    [
        (f"sed -i '{AVOID_NODE_C}' ${{1#--config=}}", "these pods went wrong: large, burst-*"),
        ("echo out of order; exit 3", "kube-scheduler ended with status 3: out of order"),
    ],
    ids=["a pod goes wrong", "a program dies"],
)
async def test_it_fails_and_cleans_up_when(start_demo, programs, tmp_path, sabotage, ending):
    (tmp_path / "bin").mkdir()
    for name in ("etcd", "kube-apiserver"):
        (tmp_path / "bin" / name).symlink_to(programs / name)
    wrapper = tmp_path / "bin" / "kube-scheduler"
    wrapper.write_text(f'#!/bin/sh\n{sabotage}\nexec "{programs}/kube-scheduler" "$@"\n')
    wrapper.chmod(0o755)
    demo = await start_demo(f"--bin-dir={wrapper.parent}")
    output = (await demo.communicate())[0].decode()
    assert (demo.returncode, leftovers(tmp_path)) == (1, [])
    assert output.endswith(f"extender: {ending}\n")


async def test_a_folder_without_the_programs_is_named(start_demo, tmp_path):
    demo = await start_demo(f"--bin-dir={tmp_path}")
    output = (await demo.communicate())[0].decode()
    assert demo.returncode == 1
    assert (
        output == f"extender: {tmp_path} has no executable etcd, kube-apiserver, kube-scheduler\n"
    )
