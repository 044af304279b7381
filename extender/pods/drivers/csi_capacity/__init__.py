"""Any CSI driver that publishes CSIStorageCapacity objects.

A pool's *figure* is the free space that such an object, or an LVMNode, last gave for it.
"""
