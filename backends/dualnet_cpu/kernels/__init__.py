"""The kernel families, a module or a folder each. They may use `codegen` and `host`, and know nothing of threads."""
