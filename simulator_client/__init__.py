"""Workflow files and generators, scenarios, and replays in process or over HTTP."""
