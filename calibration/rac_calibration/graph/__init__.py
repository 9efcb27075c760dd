"""The user's model as a graph that can be cut, stored and run."""
