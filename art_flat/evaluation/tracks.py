from art_flat.evaluation.robustbench.tracks import track_for

__all__ = ["track_for"]
