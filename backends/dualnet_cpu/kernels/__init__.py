"""One module for each family of kernels. The docstring of `dualnet_cpu` says how to add one."""
