"""Finds or fetches the control plane's programs."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path

import rattler

from extender.sandbox.process import SandboxError

KUBERNETES_VERSION = "1.34.3"
REQUIRED = ("etcd", "kube-apiserver", "kube-scheduler")


async def find_programs(folder: Path | None, say: Callable[[str], None]) -> Path:
    """The given folder, else $EXTENDER_SANDBOX_BIN, else a download that is kept for next time."""
    if given := folder or os.environ.get("EXTENDER_SANDBOX_BIN"):
        folder = Path(given).expanduser().absolute()
    else:
        version = os.environ.get("EXTENDER_SANDBOX_VERSION") or KUBERNETES_VERSION
        packages = [f"kubernetes-server={version}", f"kubernetes-client={version}", "etcd"]
        try:
            folder = await fetch(f"kubernetes-{version}", packages, say)
        except SandboxError as error:
            advice = f"or give a folder that has {', '.join(REQUIRED)} with --bin-dir"
            raise SandboxError(f"{error}. Try again, {advice}") from error
    if missing := [name for name in REQUIRED if not os.access(folder / name, os.X_OK)]:
        raise SandboxError(f"{folder} has no executable {', '.join(missing)}")
    return folder


async def fetch(name: str, packages: list[str], say: Callable[[str], None]) -> Path:
    """The folder with their programs, which is kept under that name."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    cache /= "kube-placement-extender"
    prefix = cache / name
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    say(f"Fetching {', '.join(packages)} from conda-forge into {cache}")
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if complete.exists():  # Another process has just fetched it.
                return prefix / "bin"
            records = await rattler.solve(
                ["conda-forge"],
                packages,
                gateway=rattler.Gateway(cache_dir=cache / "index"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            megabytes = sum(record.size or 0 for record in records) // 10**6
            say(f"Downloading {len(records)} packages, {megabytes} MB")
            await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=True)
            complete.touch()
    except Exception as error:  # py-rattler's errors have no common base.
        raise SandboxError(f"cannot fetch the programs: {error}") from error
    return prefix / "bin"
