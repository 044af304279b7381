"""One reservation of room for each claim, worked out from what is known of it."""
