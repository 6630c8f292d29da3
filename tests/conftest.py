"""The fixtures that all tiers share. pyproject.toml puts support/ on the path."""

from processes import kvgate, launch, spawn  # noqa: F401
