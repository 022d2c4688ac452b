"""Cross-checking: which step of which side is wrong, and how. It may use `frontends` and `planning`.

`comparison` runs two plans side by side, `walk` watches one of them, and `verdict` judges a step by the `bounds`
of its op. `guard` does so on a network's first run, and `request` when a user asks. Nothing is imported here, since a
network whose check is on record needs only `guard`.
"""
