"""What the Dask plugin and the Parsl executor are built from. None of it is public."""
