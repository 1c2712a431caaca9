"""Fields, worker identity and turn-taking. This layer needs the standard library only."""
