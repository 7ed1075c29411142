"""A folder a method: its settings, views, networks, schedules and losses."""
