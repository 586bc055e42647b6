"""Errors that are printed without a traceback."""


class UserError(Exception):
    """Bad input or a missing prerequisite. The message names the cause and the fix; the exit code is 2."""


class ContextLost(Exception):
    """The target's browser or GPU process terminated during a case: `crash`. The worker is then replaced."""
