"""Any CSI driver that publishes CSIStorageCapacity objects."""
