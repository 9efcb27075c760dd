"""What runs and bundles hold, and how they are written and read."""
