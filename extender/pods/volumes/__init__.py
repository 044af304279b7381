"""What a pod's claims need, and the rules and promises of room that hold for any driver."""
