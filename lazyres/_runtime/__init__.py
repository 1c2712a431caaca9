"""Who is running: scopes, samples and their turns, and how many samples are in flight."""
