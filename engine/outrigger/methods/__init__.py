"""One file a method: its settings, views, networks, schedule and loss."""
