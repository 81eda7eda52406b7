"""What a plan costs each rank: work, traffic, and predictions of time and memory."""
