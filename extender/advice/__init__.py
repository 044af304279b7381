"""Read-only answers for people: explain, capacity and doctor."""
