"""What each tool's keys and file names mean."""
