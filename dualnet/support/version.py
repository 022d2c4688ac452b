"""The version, where any module may import it."""

VERSION = "0.1.0"
