"""`extender ironcore`."""
