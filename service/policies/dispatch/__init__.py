"""The numbers behind decisions where tasks can wait: the rule's costs, and the actors' features."""
