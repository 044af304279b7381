# The extender's settings: see docs/reference.md.
listen: 127.0.0.1:8888
probeListen: ":8889"
