"""The kernel families. Every module here is imported when the backend first needs a kernel."""
