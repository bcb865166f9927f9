"""Snakemake on unequal nodes, through the service. Start it with `examples/snakemake/run URL`."""
