"""Placement rules for HwameiStor volumes."""
