"""The helper threads, and the native loops in which they share out jobs. It may use `codegen` and `host`."""
