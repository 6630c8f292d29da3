from servers import right, stalling  # noqa: F401
