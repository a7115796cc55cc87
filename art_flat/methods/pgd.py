from art_flat.methods.base import AttackMethod, AttackSpec
from art_flat.settings.options import Count, Positive


class PGD(AttackMethod):
    """Multi-step training (Madry et al., arXiv:1706.06083). ``step_size`` is in radii: 2.5 / steps unless given."""

    steps: Count = 10
    step_size: Positive | None = None
    random_start: bool = True

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.steps, self.step_size or 2.5 / self.steps, float(self.random_start))]
