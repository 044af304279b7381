"""What a pod's claims need, and the rules and reservations that serve any driver."""
