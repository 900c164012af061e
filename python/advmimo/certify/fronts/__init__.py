"""A threat's map from its variable to the model's input, proven affine by tracing it."""
