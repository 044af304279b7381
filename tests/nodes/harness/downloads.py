"""Fetches what the cluster needs, before the tests lose the network. Nothing is installed."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from extender.sandbox.process import SandboxError
from extender.sandbox.programs import KUBERNETES_VERSION, fetch
from tests.nodes.harness.layout import BASE_IMAGE, ROOT, TOOLS, WHEELS, WORK
from tests.support.tools import HELM_4, folder_of

PYTHON = "python{}.{}".format(*sys.version_info)
TOOL_PACKAGES = [
    "buildah",
    "catatonit",
    "containerd",
    "containernetworking-plugins",
    "docker-registry",
    "runc",
]
# Each of these is in python:3.11-slim-bookworm too, where Python is a build of its own.
BASE_IMAGE_PACKAGES = [
    "base-files",
    "coreutils",
    "dash",
    "libc-bin",
    "libstdc++6",
    f"{PYTHON}-venv",
]

# Keeps apt's lists in our folder, and turns off the hooks that would write elsewhere.
APT_CONFIGURATION = """
Dir::State::lists "{folder}/lists";
Dir::Cache "{folder}";
Debug::NoLocking "true";
APT::Sandbox::User "root";
APT::Install-Recommends "false";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def fetch_all():
    """Returns the folders that have Kubernetes' programs and Helm."""
    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(job) for job in (_conda_programs, _debian_packages, _wheels)]
        try:
            programs, *_ = (job.result() for job in jobs)
        except SandboxError as error:
            sys.exit(f"make test-nodes: {error}")
    return programs


def _conda_programs():
    parts = ("server", "client", "node")
    packages = ["etcd", *(f"kubernetes-{part}={KUBERNETES_VERSION}" for part in parts)]
    kubernetes = asyncio.run(fetch(f"kubernetes-node-{KUBERNETES_VERSION}", packages, print))
    return [kubernetes, folder_of(HELM_4)]


def _debian_packages():
    recipe = Path(__file__).read_text() + PYTHON
    if _is_current("debian", recipe):
        return
    print(f"Unpacking Debian's {', '.join(TOOL_PACKAGES)} and Python into {WORK}", flush=True)
    with tempfile.TemporaryDirectory(dir=WORK) as temporary:
        folder = Path(temporary)
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "apt.conf").write_text(APT_CONFIGURATION.format(folder=folder))
        apt = ["apt-get", "-qq", "-c", folder / "apt.conf"]
        _run(*apt, "update")
        _unpack([*apt, "--reinstall"], TOOL_PACKAGES, TOOLS)
        # Told that nothing is installed, apt fetches every dependency.
        _unpack([*apt, "-o", "Dir::State::status=/dev/null"], BASE_IMAGE_PACKAGES, BASE_IMAGE)
    # As in the `python` image, there is a /usr/local/bin/python, and no compiled standard library.
    (BASE_IMAGE / "usr/local/bin").mkdir(parents=True)
    (BASE_IMAGE / "usr/local/bin/python").symlink_to(f"/usr/bin/{PYTHON}")
    _record("debian", recipe)


def _unpack(apt, packages, target):
    shutil.rmtree(target, ignore_errors=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (target / "usr" / name).mkdir(parents=True)
        (target / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(dir=WORK) as archives:
        _run(*apt, "-o", f"Dir::Cache::archives={archives}", "install", "-d", *packages)
        extract = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
        for archive in Path(archives).glob("*.deb"):
            _run("bash", "-o", "pipefail", "-c", extract, "-", archive, target)


def _wheels():
    """What the Dockerfile's pip asks for."""
    requirements = ROOT / "requirements.txt"
    builders = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    recipe = f"{PYTHON} {builders} {requirements.read_text()}"
    if _is_current("wheels", recipe):
        return
    print(f"Downloading the image's wheels into {WHEELS}", flush=True)
    shutil.rmtree(WHEELS, ignore_errors=True)
    download = [sys.executable, "-m", "pip", "download", "--dest", WHEELS]
    _run(*download, "--no-deps", "--requirement", requirements)
    _run(*download, *builders)
    _record("wheels", recipe)


def _is_current(name, recipe):
    """Whether an earlier run finished that download, from the same recipe."""
    stamp = WORK / f"{name}.recipe"
    if stamp.exists() and stamp.read_text() == recipe:
        return True
    stamp.unlink(missing_ok=True)
    return False


def _record(name, recipe):
    (WORK / f"{name}.recipe").write_text(recipe)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SandboxError(f"`{' '.join(map(str, command))}` failed:\n{done.stderr}")
