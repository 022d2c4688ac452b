"""What every stage passes on: programs, graphs, expressions, constants and tensors. It may use `support`."""
