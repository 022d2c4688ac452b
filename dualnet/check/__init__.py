"""Cross-checking: which step of which side is wrong, and how. It may use `frontends` and `planning`."""
