"""A real control plane on loopback, and stand-ins for what cannot run there."""
