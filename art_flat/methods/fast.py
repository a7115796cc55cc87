from art_flat.methods.base import AttackMethod, AttackSpec
from art_flat.settings.options import Positive


class Fast(AttackMethod):
    """FGSM from a random start (Wong et al., arXiv:2001.03994). ``step_size`` is in radii."""

    step_size: Positive = 1.25

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(step_size=self.step_size, start=1.0)]
