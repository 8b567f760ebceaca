"""What several suites share: starting and controlling jobs, and stand-ins for outside services."""
