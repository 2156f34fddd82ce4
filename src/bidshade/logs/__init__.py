"""Read, validate and write auction logs."""
