"""The gRPC contracts, and the stubs that `make stubs` generates from them."""
