"""Why a pod waits, by the names that `extender pending` gives, from the live caches.

It asks no provider and reserves nothing. kube-scheduler's own filters are judged by our model of
them, since we are not called for a pod that they refuse everywhere.
"""

from collections.abc import Container

from msgspec.structs import replace

from extender.engine.decision import IN_ITS_TURN, Decision
from extender.engine.nodes import some
from extender.engine.plugins import NodeFilter, PluginResult, passing
from extender.engine.rules import Blocked
from extender.pods.cluster.deferred import BUSY
from extender.pods.cluster.pod import Pod
from extender.pods.framework.plugin import UNSEEN
from extender.pods.scheduling.data_node_causes import why_not_beside_data
from extender.pods.scheduling.service import PodService
from extender.pods.simulation.claim_filters import ClaimFilters

NOT_JUDGED = "not-judged"
"""Its turn has not come, or only the command can tell: the extender reads no Namespaces."""


class Causes:
    def __init__(self, service: PodService, claims_in_use: Container[str]) -> None:
        """`claims_in_use` has the keys of the claims of pods that have a node."""
        self._service = service
        self._context = service.context
        self._claims = ClaimFilters(service.volumes, claims_in_use.__contains__)
        self._pinned = {each.claim.key for each in service.volumes.reports.pinned_claims()}

    def of(self, pod: Pod) -> str:
        """BUSY's name means that the pod can be judged once the deferred work is done."""
        if any(use.key in self._pinned for use in pod.claims):
            return "pinned"
        try:
            decision = self._decide(replace(pod, nominated_node=""))
        except Blocked as blocked:
            is_its_cause = blocked.refusal.rule == BUSY.name or pod.spec.problem
            return blocked.refusal.rule if is_its_cause else NOT_JUDGED
        if some(decision.passed):
            return self._though_it_fits(pod)
        if beside_data := why_not_beside_data(pod, self._service.volumes, lambda _: decision):
            return beside_data.rule
        # That of the nodes that passed the most filters.
        rules = [node_filter.refusal.rule for node_filter, _ in decision.failures()]
        return rules[-1] if rules else "no-nodes"

    def _decide(self, pod: Pod) -> Decision:
        """Over all nodes, with kube-scheduler's filters first. Raises Blocked."""
        context, upstream = self._context, PluginResult()
        everywhere = context.model.nodes.exists.values
        of_claims = self._claims.filters(pod)
        if not all(context.claims.get(use.key) for use in pod.claims):
            # ClaimFilters would go through all claims, to suggest a name that nobody reads here.
            missing = NodeFilter(context.index.nowhere(), UNSEEN.refusal("a claim is missing"))
            of_claims = iter([missing])
        work = context.work_for(pod, upstream)
        upstream.filters = list(context.model.filters(pod, work, of_claims))
        offered = passing(everywhere, upstream.filters)
        ours = self._service.pipeline.decider.decide(pod, offered).results
        return Decision(everywhere, [upstream, *ours], IN_ITS_TURN)

    def _though_it_fits(self, pod: Pod) -> str:
        claims = self._service.volumes.storage.claims_of(pod)
        if any(claim.selected_node and not claim.volume_name for claim in claims):
            return "provisioning"
        known = {*self._context.options.scheduler_names, "default-scheduler"}
        return "unknown" if pod.scheduler in known else "scheduler"
