"""The sync-free optimizers, and what the device does around the step of any optimizer."""
