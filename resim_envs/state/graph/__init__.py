"""The object graph backend: saves all that is reachable from some root objects, and restores it with its aliasing."""
