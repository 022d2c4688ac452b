from cpu.conftest import guard_regions  # noqa: F401
