"""rac-stress: corrupted, foreign and adversarial images."""
