"""A network as a graph of ops: what the tracer and the readers make, and all else reads."""
