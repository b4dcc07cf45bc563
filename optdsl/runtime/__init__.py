"""What built optimizers run on."""
