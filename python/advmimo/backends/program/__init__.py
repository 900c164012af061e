"""From a graph to the instructions that the CPU kernels run, forward and backward."""
