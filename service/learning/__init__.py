"""Pre-training, PPO, and the learner that runs beside the server."""
