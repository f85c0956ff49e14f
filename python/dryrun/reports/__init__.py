"""What a run tells: the page, the files that the user asks for, and PyTorch's snapshots."""
