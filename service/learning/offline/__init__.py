"""`train`: the teacher, imitation, PPO, and the evolved baselines."""
