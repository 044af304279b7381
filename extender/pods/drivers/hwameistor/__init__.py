"""HwameiStor: its LVM volumes and its raw disks.

`records` reads its objects, `state` follows them, and `pools` restates them in the terms of any
driver. `planning` and `sources` say which volume a claim would become, and `rules` where it may go.
"""
