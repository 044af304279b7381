"""`extender doctor`."""
