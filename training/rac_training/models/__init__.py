"""From a model's name and its checkpoint to a module that gives class scores."""
