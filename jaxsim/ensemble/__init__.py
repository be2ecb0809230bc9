"""What every engine shares: keys, tiles, chunks, statuses and results."""
