"""The core ops, a module per family, with the builder that adds them to a graph. It may use `ir`."""
