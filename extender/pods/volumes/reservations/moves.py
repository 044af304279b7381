"""Room on the target of each move that a command has recorded on a PersistentVolume."""

from collections import Counter
from functools import partial

from extender.engine.ledger import Phase, Reservation
from extender.pods.cluster.claims import Claim
from extender.pods.volumes.move_records import Step, StepVolume
from extender.pods.volumes.records import PersistentVolume
from extender.pods.volumes.reservations.records import Outcome
from extender.pods.volumes.reservations.writer import ReservationWriter
from extender.pods.volumes.storage import Storage


class Moves:
    """No time limit ends these: only the volume's arrival, or the removal of the record."""

    def __init__(self, storage: Storage, writer: ReservationWriter) -> None:
        self._storage = storage
        self._writer = writer
        self.recorded: dict[str, PersistentVolume] = {}
        """The volumes that have a record, by name."""
        self._keys: dict[str, set[str]] = {}
        storage.persistent_volumes.subscribe(self._on_persistent_volume)
        storage.claims.subscribe(self._on_claim)
        storage.on_volume.append(self._on_volume)

    def _on_persistent_volume(
        self, name: str, _old: PersistentVolume | None, new: PersistentVolume | None
    ) -> None:
        if new and new.moves:
            self.recorded[name] = new
        elif not self.recorded.pop(name, None):
            return
        self._update(name)

    def _on_claim(self, key: str, _old: Claim | None, _new: Claim | None) -> None:
        for name, volume in self.recorded.items():
            if any(each.claim == key for step in volume.moves for each in step.volumes):
                self._update(name)

    def _on_volume(self, handle: str, _existed: bool) -> None:
        for name, volume in self.recorded.items():
            if volume.handle == handle:
                self._update(name)

    def _update(self, name: str) -> None:
        steps = self.recorded[name].moves if name in self.recorded else ()
        wanted = {
            f"move of {name} from {step.source}": self._reservation(step, volume)
            for step in steps
            for volume in step.volumes
            if volume.volume == name and volume.resource
        }
        for key in self._keys.pop(name, set()) | wanted.keys():
            self._writer.write(key, Outcome(wanted.get(key)), partial(self._update, name))
        if wanted:
            self._keys[name] = set(wanted)

    def _reservation(self, step: Step, volume: StepVolume) -> Reservation | None:
        copies = (not self._has_arrived(step, volume)) + volume.spare
        amounts = Counter(dict.fromkeys(volume.slots, copies))
        amounts[volume.resource] = volume.size * copies
        return Reservation(Phase.ASSUMED, amounts, (step.target,)) if copies else None

    def _has_arrived(self, step: Step, volume: StepVolume) -> bool:
        """From then on, the volume or its new claim has a reservation of its own."""
        if step.action == "rebuild":
            claim = self._storage.claims.get(volume.claim)
            is_new = claim and claim.uid != volume.claim_uid
            return bool(claim and is_new and (claim.selected_node or claim.volume_name))
        placed = self._storage.placed_volume(volume.handle)
        return placed is not None and step.target in placed.nodes
