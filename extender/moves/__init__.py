"""Plans and carries out drain, recover and rebalance."""
