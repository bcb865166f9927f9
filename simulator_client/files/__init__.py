"""Reads users' files: workflows, machines, tables and documents."""
