"""One step of an optimizer. Start at `Stepper.run` in stepper.py."""
