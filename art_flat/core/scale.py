"""Checks that the data, its bounds and the radius are on one scale."""

from collections.abc import Iterator

import torch
from torch import Tensor

from art_flat.core.norms import TINY
from art_flat.core.threat import Threat


def outside_bounds(threat: Threat, smallest: Tensor, largest: Tensor) -> Iterator[str]:
    """Problems with data whose features run from ``smallest`` to ``largest``."""
    if not bool(smallest.isfinite().all() & largest.isfinite().all()):
        yield "The inputs hold NaN or infinite values. Remove or fill in those examples."
    elif threat.low is not None and threat.high is not None:
        low, high = threat.low.cpu(), threat.high.cpu()
        slack = 1e-6 * (high - low).nan_to_num(posinf=0.0)
        if bool(((smallest < low - slack) | (largest > high + slack)).any()):
            yield (
                f"The inputs run from {smallest.min():g} to {largest.max():g}, outside clip_values "
                f"({low.min():g} to {high.max():g}). Rescale the inputs, or correct clip_values."
            )


def radius_too_large(threat: Threat, smallest: Tensor, largest: Tensor, *, share: float = 0.5) -> Iterator[str]:
    """A problem if the radius covers ``share`` of the range. At a half, every input can be made the same one."""
    if threat.restrictions is not None:
        return
    span = (largest - smallest).cpu()
    if threat.low is not None and threat.high is not None:
        allowed = (threat.high - threat.low).cpu().expand_as(span)
        span = torch.where(allowed.isfinite(), allowed, span)
    eps = threat.eps.cpu()
    if 0 < float(threat.ball.size((share * span / eps.clamp_min(TINY)).reshape(1, -1))) <= 1:
        largest_eps = float(eps.max())
        fix = f"Did you mean {largest_eps:g}/255?" if largest_eps >= 1 and span.max() <= 2 else "Use a smaller one."
        yield (
            f"`eps={largest_eps:g}` covers the whole range of the data, whose values span {span.max():g}: no "
            f"classifier can be robust to that. It is in the units of the raw inputs. {fix}"
        )


def radius_too_small(threat: Threat, sample: Tensor) -> Iterator[str]:
    """A problem if images are stored in grey levels, and the radius cannot move a pixel by even half of one."""
    eps, top = float(threat.eps.max()), float(sample.max())
    if sample.ndim == 2 and (threat.low is None or threat.high is None or threat.high.ndim):
        return  # A table's counts and amounts have no usual radius. Flattened images share their bounds.
    whole = bool((sample == sample.round()).all())
    ceiling = top if threat.high is None or not bool(threat.high.isfinite().all()) else float(threat.high.max())
    in_levels = (whole and top > 8 and (sample.ndim > 2 or ceiling == 255)) or (ceiling == 255 and top > 8)
    # Under L2 the whole radius may go on one pixel, so the usual 0.5 for 0..1 is as much a mistake as 8/255.
    if in_levels and eps > 0 and (eps < 0.5 if threat.ball.is_box else eps < 1):
        scale = 255.0 if 127 < ceiling <= 255 else ceiling
        yield (
            f"`eps={eps:.3g}` is under one grey level of these inputs, which run up to {top:g}. It is in the units of "
            f"the raw inputs. Did you mean {eps * scale:.3g}, which is {eps:.3g} × {scale:g}?"
        )
