"""What this machine's CPU and memory offer. It uses only the core."""
