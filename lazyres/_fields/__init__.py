"""Fields: values that each worker builds for itself, and that stay in step with the parent."""
