"""Helm, from conda-forge, and promtool, from the PATH."""

import asyncio
import functools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from extender.sandbox.programs import fetch
from tests.support.kubectl import MANIFESTS

CHART = MANIFESTS / "chart"
HELM_4, HELM_3 = "kubernetes-helm=4.2.0", "kubernetes-helm=3"


@functools.cache
def folder_of(package):
    with ThreadPoolExecutor(1) as thread:  # The test may have a loop running.
        fetching = fetch(package.replace("=", "-"), [package], print)
        return thread.submit(asyncio.run, fetching).result()


def _run(program, arguments, fails, **options):
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr if fails else done.stdout


def helm(*arguments, plane=None, package=HELM_4, fails=False):
    environment = {"KUBECONFIG": "/dev/null"}
    if plane:
        environment = {"KUBECONFIG": str(plane.kubeconfig), "HOME": str(plane.folder)}
    return _run(folder_of(package) / "helm", arguments, fails, env=environment)


def promtool(*arguments, stdin=None):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on the PATH")
    return _run("promtool", arguments, fails=False, input=stdin)


def documents(text):
    return [each for each in yaml.safe_load_all(text) if each]
