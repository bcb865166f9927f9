"""Learning while serving: live windows, replays and the gate."""
