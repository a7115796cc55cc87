from art_flat.evaluation.attacks import check_name

__all__ = ["check_name"]
