"""A compiled simulator for evolution strategies, which need some 100 million decisions.

It calls the service's own kernels for reservations, costs, features and actors, and tests hold its
placements equal to the real simulator's. It has one owner, no priorities or deadlines, and
estimates that stay as they are given. No figure that the project reports comes from it.

Only the event loop and the shortlist's bookkeeping are written again here, so a change to those in
the cycle must be made in both places.
"""
