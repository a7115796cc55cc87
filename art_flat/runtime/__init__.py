"""The machine that a job runs on: its device, processes, random streams and files, and users' own code."""
