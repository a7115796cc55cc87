"""The network as attacks see it, its loss, threat models, and the gradient attack."""
