"""What the API server and the controllers would do with the objects of a release."""
