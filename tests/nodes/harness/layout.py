"""Where the cluster keeps its files, and its addresses."""

from pathlib import Path

HARNESS = Path(__file__).resolve().parent
ROOT = HARNESS.parents[2]
WORK = ROOT / "build/nodes"

# Downloads, which are kept for the next run.
TOOLS = WORK / "tools"
BASE_IMAGE = WORK / "base-image"
WHEELS = WORK / "wheels"

LOGS = WORK / "logs"
STATE = WORK / "state"
"""A tmpfs that only the cluster's own mount namespace sees."""

INSIDE = "TEST_NODES_ISOLATED"
"""This environment variable is set in the cluster's namespaces."""

# These exist only in the cluster's network namespace, which has no route out.
CONTROL_PLANE_ADDRESS = "10.200.0.1"
SERVICE_RANGE, KUBERNETES_SERVICE_ADDRESS = "10.96.0.0/24", "10.96.0.1"
REGISTRY = f"{CONTROL_PLANE_ADDRESS}:5000"
