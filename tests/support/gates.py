"""Marks that give a test's `cluster` the feature gates that are on from Kubernetes 1.35."""

import pytest

from extender.sandbox.control_plane import newer_gates_everywhere

DEFAULT, NEWER = "default gates", "newer gates"

with_newer_gates = pytest.mark.parametrize("plane", [NEWER], indirect=True)
both_ways = pytest.mark.parametrize(
    "plane", [NEWER] if newer_gates_everywhere() else [DEFAULT, NEWER], indirect=True
)
