"""The suites that measure flowtime: policies, learning, the Dask plugin and the simulator."""
