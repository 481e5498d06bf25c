"""What a trainer asks of a rank: weight updates, pauses, and releasing memory. Start at `rollouts`."""
