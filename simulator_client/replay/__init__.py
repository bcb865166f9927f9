"""Runs a scenario in process, or against a service over HTTP."""
