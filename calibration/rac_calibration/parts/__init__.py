"""What policies build plans from: small nets, banks and gates, and their training."""
