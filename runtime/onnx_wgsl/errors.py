class Unsupported(Exception):
    """The model is valid, but needs something that the executor lacks."""


class InvalidInput(ValueError):
    """The model or its inputs break the ONNX specification."""


class ShaderError(Exception):
    """A shader does not link or compile, or wrote outside its tensor."""


class NoAdapter(Exception):
    """There is no GPU adapter, or none that matches the request."""
