"""HwameiStor: its LVM volumes and its raw disks."""
