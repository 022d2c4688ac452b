"""Turns a schedule into a native table of steps, and runs it. It may use every other folder."""
