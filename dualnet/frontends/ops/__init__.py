"""What several formats lower alike, a module for each subject. It may use `dualnet.ops` and `ir`, but no format."""
