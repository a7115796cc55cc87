"""Each setting, declared once, and the syntax of radii and bounds. Nothing here imports torch."""
