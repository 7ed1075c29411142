"""Starting ranks, and each rank's life from joining the job to leaving it."""
