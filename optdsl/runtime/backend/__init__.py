"""What all back ends share: the runner, the driver of the stages, and the tables of a kernel."""
