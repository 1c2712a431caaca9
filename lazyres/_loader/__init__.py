"""Everything that touches torch's DataLoader."""
