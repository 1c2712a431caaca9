"""Loading samples, without workers and in real ones, and recording what came out."""
