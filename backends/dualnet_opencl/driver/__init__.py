"""The calls into a vendor's driver: contexts, memory, programs and launches. It may use `codegen` and `device`."""
