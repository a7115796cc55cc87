from art_flat.methods.pgd import PGD
from art_flat.settings.options import Positive


class PGDLarge(PGD):
    """PGD from the clean point in steps of a whole radius (FLAT paper, Appendix A.2)."""

    step_size: Positive | None = 1.0
    random_start: bool = False
