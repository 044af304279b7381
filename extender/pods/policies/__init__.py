"""Placement by constraint policy."""
