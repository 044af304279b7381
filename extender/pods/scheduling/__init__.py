"""Answers the verbs, remembers the pods that wait, and nominates nodes for them."""
