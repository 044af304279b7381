"""HwameiStor: its LVM volumes and its raw disks.

`records` reads its objects, `state` follows them, and `pools` restates them in the terms of any
driver. `planning` and `sources` say which volume a claim would become, and `rules` where it may go.

The rules follow HwameiStor at commit e806f9f6. These departures from its scheduler are deliberate:

- Whatever the driver would refuse or fail on is refused in filter, as it would pin the claim:
  groups, size limits, `minCap`, bad parameters, unready snapshots, Offline nodes and unsynced
  replicas.
- Every claim counts, once, and those in one pool count as their sum. That includes ephemeral
  volumes, and Bound claims whose class is gone. A Pending claim that names a volume is existing.
- `dataSourceRef` and a source's API group count, for other namespaces and for populators. A
  clone's source is found by its volumeHandle, which for a static volume is not its name.
- Only a pod with LVM claims needs a LocalStorageNode.
- The score has weight 1 and not 10, which overrode the pod's own preferences. Disks have no score.
- Claims are annotated before or after the scheduling cycle, since a write during it fails it.
"""
