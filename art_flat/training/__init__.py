"""Checks a training job, and puts the engine and the guard together."""
