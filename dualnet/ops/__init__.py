"""The core ops, a module per family. Frontends lower to them, and backends have kernels for them."""
