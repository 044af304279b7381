"""The tests under real kubelets start only where they can keep to themselves."""

import os
import subprocess
import sys

import pytest

from tests.nodes.__main__ import main
from tests.nodes.harness.layout import ROOT


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "--quiet", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_without_root_it_says_so(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(SystemExit, match="make test-nodes cannot run here: it needs root"):
        main([])


def test_plain_pytest_refuses_to_run_them():
    done = run_pytest("tests/nodes")
    assert done.returncode == 2
    assert "use `make test-nodes`" in done.stdout
