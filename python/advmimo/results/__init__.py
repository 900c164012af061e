"""What a run measured, and how that is stored."""
