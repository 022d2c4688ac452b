"""Attention with a running softmax, whose scores never reach memory. It may use `codegen`, but no other family."""
