"""Which devices there are and what each can do, found without loading a driver. It uses only the core."""
