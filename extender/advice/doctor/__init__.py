"""Checks of the installation and the cluster."""
