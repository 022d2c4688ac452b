"""From a program and its feeds to plans: tracing, kernel choice and running. It may use `passes` and `backend`."""
