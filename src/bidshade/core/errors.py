"""The exception for invalid caller input."""


class InputError(ValueError):
    """An argument, file or setting is invalid.

    The message names the parameter or file and the cause. The call that raises it changes no state.

    Examples
    --------
    >>> from bidshade import InputError, Shader
    >>> try:
    ...     Shader(seed=-1)
    ... except InputError as error:
    ...     print(error)
    seed must be an integer >= 0, got -1
    """
