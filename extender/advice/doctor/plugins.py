"""Which plugins an unmodified kube-scheduler has."""

import re

from extender.advice.doctor.versions import Version
from extender.pods.framework.findings import Level

LAST_KNOWN = (1, 34)
BUILT_IN = frozenset(
    """
    DefaultBinder DefaultPreemption DynamicResources ImageLocality InterPodAffinity NodeAffinity
    NodeName NodePorts NodeResourcesBalancedAllocation NodeResourcesFit NodeUnschedulable
    NodeVolumeLimits PodTopologySpread PrioritySort SchedulingGates TaintToleration VolumeBinding
    VolumeRestrictions VolumeZone
    """.split()  # noqa: SIM905
)
_UNTIL_1_31 = {"AzureDiskLimits", "CinderLimits", "EBSLimits", "GCEPDLimits"}


def lack_of(name: str, version: Version) -> Level | None:
    """How grave it is to enable this plugin."""
    if name in BUILT_IN or (name in _UNTIL_1_31 and version < (1, 32)):
        return None
    could_be_new = re.fullmatch(r"[A-Z]\w+", name) and not name.startswith("ConstraintPolicy")
    return "unchecked" if could_be_new and version[:2] > LAST_KNOWN else "failure"
