"""Dealing: the plan of an epoch, where a loader is in it, and the batches made ahead of the loop."""
