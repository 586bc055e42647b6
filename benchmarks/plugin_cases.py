"""The baseline for case files: runs each case directly on ONNX Runtime's plugin EP, with a fixed tolerance."""

import sys
from contextlib import suppress

import numpy as np

from benchmarks import naive_loop
from conformance.casefile import find_case_files, read_cases
from conformance.core.case import Case


def main(directory: str) -> None:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    device, pass_count = naive_loop.webgpu_device(), 0
    for case in (case for path in find_case_files([directory]) for case in read_cases(path)):
        if isinstance(case, Case):
            options = ort.SessionOptions()
            options.add_provider_for_devices([device], {"preserveDevice": "1"})
            with suppress(Exception):
                outputs = ort.InferenceSession(case.serialized, options).run(None, case.feeds)
                pass_count += all(
                    np.allclose(a, b, 1e-3, 1e-3) for a, b in zip(outputs, case.expected.values())
                )
    print(pass_count, "passed")


if __name__ == "__main__":
    main(sys.argv[1])
