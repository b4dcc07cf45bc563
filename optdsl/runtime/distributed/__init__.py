"""What ranks exchange when parameters are sharded, or a sum is over several processes."""
