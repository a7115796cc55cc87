"""RobustBench: its model zoo, its tracks, and submissions to its leaderboard."""
