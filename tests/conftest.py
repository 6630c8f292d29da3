"""The fixtures that all test files share."""

from processes import kvgate, spawn  # noqa: F401
from servers import right, stalling  # noqa: F401
