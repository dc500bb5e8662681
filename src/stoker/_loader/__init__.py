"""The Loader: its options, planning, iterator, state and inspection."""
