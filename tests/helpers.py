"""What several test modules share."""

from pathlib import Path

ROOT = Path(__file__).parent.parent


def error(actual, expected):
    """Relative L2 error. NaN fails every `<`."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()
