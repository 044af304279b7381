"""What every plugin is given and must provide: the context, the options, and its interface."""
