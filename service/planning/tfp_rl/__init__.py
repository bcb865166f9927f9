"""TFP-RL: its networks, roll-outs and training."""
