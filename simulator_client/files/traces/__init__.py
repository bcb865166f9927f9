"""Workflow files: Pegasus DAX 2 and 3, Pegasus 5 YAML, and WfCommons WfFormat."""
