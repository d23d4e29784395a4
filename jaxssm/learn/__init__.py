"""Learning: EM, gradient methods, starts and uncertainty. It knows `core.protocol` and no concrete model."""
