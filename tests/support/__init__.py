"""What several suites share: starting and steering jobs, and stand-ins for outside services."""
