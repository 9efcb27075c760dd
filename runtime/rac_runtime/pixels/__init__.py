"""From a file, an array or a camera's frame to the pixels that a model takes."""
