import numpy as np

from conformance.core.case import Case
from conformance.operators import interpreter


def test_roi_align_position_errors_do_not_cancel_within_a_bin():
    """The two samples, at 400.5 and 401.5, lie on slopes of +1 and -1."""
    image = np.zeros((1, 1, 1, 410), np.float32)
    image[..., 401] = 1
    inputs = [image, np.float32([[400.5, 0, 402.5, 1]]), np.int64([0])]
    (result,) = interpreter.evaluate_case(Case.single("RoiAlign", inputs, {"sampling_ratio": 2}, opset=16))
    position_ulp = np.spacing(np.float32(400))
    assert result.value.item() == 0.5
    assert position_ulp < result.error.item() < 10 * position_ulp
