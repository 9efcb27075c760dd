"""What the commands of every package share."""
