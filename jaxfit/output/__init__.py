"""What a run leaves on disk: result folders, saved state and the report."""
