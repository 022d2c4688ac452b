"""Plumbing that knows nothing of networks. It may use only `errors`."""
