"""OpenTelemetry spans for ready tensors and for exchanges. They go to the application's tracer provider."""

import contextlib
from typing import Any

from covey.cluster.buckets.bucket import Bucket
from covey.utils.extras import import_extra


class Telemetry:
    def __init__(self) -> None:
        self._tracer = import_extra("opentelemetry.trace", "telemetry").get_tracer("covey.cluster")

    def tensor_ready(self, model: str, name: str) -> None:
        self._tracer.start_span("tensor_ready", attributes={"model": model, "tensor_name": name}).end()

    def exchange(self, model: str, bucket: Bucket, operation: str) -> contextlib.AbstractContextManager[Any]:
        attributes = {
            "model": model,
            "bucket": bucket.name,
            "operation": operation,
            "bytes": bucket.bytes(),
            "tensor_names": [member.name for member in bucket.tensors],
        }
        span: contextlib.AbstractContextManager[Any] = self._tracer.start_span("exchange", attributes=attributes)
        return span
