"""The pod pipeline and its plugins."""
