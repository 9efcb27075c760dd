"""Reads and checks a model and its images, and makes them a job for a policy."""
