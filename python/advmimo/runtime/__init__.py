"""What any long job needs of the machine: devices, seeds, workers, a cache and interrupts."""
