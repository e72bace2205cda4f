"""When a measured gain is enough to act on. `make bench ONLY=decision` simulates this rule beside others."""

from collections.abc import Sequence

import numpy as np

from registry.tasks.bootstrap import Draws

MARGIN = 0.75
"""The gain, in standard errors, that confirms a choice. It picks a loser in under a tenth of short series."""


def confirmed(gains: Sequence[Draws], margin: float = MARGIN) -> bool:
    """Whether the mean gain over some periods stands out from both the noise of their rows and their own scatter."""
    if not gains:
        return False
    mean = np.mean(gains, axis=0)
    scatter = np.std([gain[0] for gain in gains], ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0
    return bool(mean[0] > margin * max(mean[1:].std(), scatter))
