"""From a graph of any ops to one whose nodes are all an activation of an affine map."""
