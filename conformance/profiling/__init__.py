"""The logic of `conformance profile`: latency, time by node, and transfers between CPU and GPU."""
