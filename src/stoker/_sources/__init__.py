"""Maps an index to a record. Sources know nothing of transforms or batches."""
