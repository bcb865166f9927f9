"""TFP-RL: its networks, roll-outs and training.

At each step, a time and a cost sub-agent score pairs of ready task and machine with a pointer
network. The top 5 pairs go on to an LSTM, which carries the earlier steps. It is a standard cell,
reads the pairs' features as well as their scores, and its output is added to those scores. The
action is drawn from the pairs that no other beats under both sub-agents.

The rewards are minus the growth in cost, and minus the growth in projected makespan. The shipped
weights had 1,000 updates on random workflows of 60 to 120 tasks and machines of one slot, and never
saw the benchmark's families. A3C takes no lock, so two runs with several workers differ.
"""
