"""Running a network, and taking its gradient, with each record kept from the others."""
