"""Turns a schedule into a table of launches, and runs it. It may use every other folder."""
