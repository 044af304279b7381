"""`extender proxmox`."""
