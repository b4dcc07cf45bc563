"""One step of an optimizer. Start at `Stepper.open` and `Stepper.take` in stepper.py."""
