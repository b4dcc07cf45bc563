"""One parameter and its state: shapes, strides, shards and storage formats."""
