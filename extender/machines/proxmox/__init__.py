"""Says where a Proxmox VM should go, and holds its room and vmid."""
