"""Everything that knows about DeepSpeed and about ranks."""
