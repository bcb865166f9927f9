"""The scheduling service: its state machine, policies, simulator, learner, stores and API."""
