"""The kernels and threads of the cpu back end."""
