"""The releases of torch that fxcast works with. It leans on private APIs, which move."""

import importlib.metadata
import re
import sys
import warnings

OLDEST, NEWEST = (2, 11), (2, 14)


def check_torch() -> None:
    """Refuses an older torch and warns of a newer one, before any of it is imported."""
    try:
        installed = getattr(sys.modules.get("torch"), "__version__", None)
        installed = installed or importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return  # a source tree on the path, or no torch at all, which its import will say
    release = tuple(map(int, re.findall(r"\d+", installed)[:2]))
    oldest, newest = ("{}.{}".format(*one) for one in (OLDEST, NEWEST))
    problem = (
        f"fxcast supports torch {oldest} to {newest}, but this is torch {installed}. "
        f"Install a supported one: pip install 'torch>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}'"
    )
    if release < OLDEST:
        raise ImportError(problem)
    if release > NEWEST:
        warnings.warn(problem, stacklevel=3)
