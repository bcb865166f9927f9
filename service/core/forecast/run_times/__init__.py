"""The parts of the run-time model. `forecast.estimates` puts them together."""
