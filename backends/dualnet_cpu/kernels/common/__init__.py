"""What several families build on. It uses no family."""
