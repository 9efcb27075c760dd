"""A stand-in for a GPU, to test our logic. It says nothing about real hardware or speed."""
