"""Parameter sets times replicates, as labelled arrays."""
