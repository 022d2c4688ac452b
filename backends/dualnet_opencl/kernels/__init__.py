"""The kernel families, a folder each, with their `.cl` files. They may use `codegen` and `device`, but no driver."""
