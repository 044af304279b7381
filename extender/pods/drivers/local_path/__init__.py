"""Provisioners that publish no capacity, such as local-path. A node's annotation gives its size."""
