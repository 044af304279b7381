"""A real registry, and stand-ins for the public images, which cannot be pulled here."""

import re
import shutil
import socket

import orjson

from extender.sandbox.programs import KUBERNETES_VERSION
from tests.nodes.harness.commands import run
from tests.nodes.harness.control_plane import start
from tests.nodes.harness.layout import BASE_IMAGE, REGISTRY, ROOT, STATE, WHEELS

PAUSE_IMAGE = f"{REGISTRY}/pause:stand-in"
SHELL_IMAGE = f"{REGISTRY}/shell:stand-in"
"""Has sh and coreutils, for the tests' own pods."""

BUILD_ENVIRONMENT = {
    "BUILDER": "buildah",
    "BUILDAH_ISOLATION": "chroot",
    "STORAGE_DRIVER": "overlay",
    "CONTAINERS_REGISTRIES_CONF": str(STATE / "registries.conf"),
    # For `make image`: with no network, pip takes the wheels that were downloaded before.
    "ARGS": f"--pull-never -v {WHEELS}:/mnt:ro -v {STATE}/pip.conf:/etc/pip.conf:ro",
}


async def start_registry():
    (STATE / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /mnt\n")
    (STATE / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n'
    )
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(STATE / "registry")}},
        "http": {"addr": REGISTRY},
    }
    (STATE / "registry.json").write_bytes(orjson.dumps(config))
    registry = start("registry", "docker-registry", "serve", STATE / "registry.json")

    async def listening():
        host, port = REGISTRY.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    await registry.wait_until(listening)


async def build_stand_in_images():
    pause = {"/usr/bin/catatonit": "/pause"}
    await _build(PAUSE_IMAGE, pause, "--entrypoint", '["/pause", "-P"]', "--user", "65535")

    # The nodes take our registry for a mirror of registry.k8s.io.
    scheduler_image = f"{REGISTRY}/kube-scheduler:v{KUBERNETES_VERSION}"
    loader = "/lib64/ld-linux-x86-64.so.2"  # conda-forge's build asks for it.
    scheduler = {shutil.which("kube-scheduler"): "/usr/local/bin/kube-scheduler", loader: loader}
    await _build(scheduler_image, scheduler)

    await _build(SHELL_IMAGE, {BASE_IMAGE: "/"}, "--env", "LANG=C.UTF-8")
    base = re.search(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    await buildah("tag", SHELL_IMAGE, f"docker.io/library/{base}")


async def _build(name, files, *config):
    container = (await buildah("from", "scratch")).strip()
    for source, target in files.items():
        await buildah("copy", container, source, target)
    await buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", *config, container)
    await buildah("commit", "--rm", container, name)
    await buildah("push", name)


async def buildah(*words):
    return await run("buildah", *words, **BUILD_ENVIRONMENT)
