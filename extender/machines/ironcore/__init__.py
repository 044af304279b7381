"""A scheduler for IronCore Machines."""
