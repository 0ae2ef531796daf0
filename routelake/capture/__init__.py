"""Capture MoE routing inside an engine: the recorder, and its adapters for transformers."""

from routelake.errors import needs_extra

with needs_extra("transformers"):
    from routelake.capture.engines.control import Control, control
    from routelake.capture.engines.transformers.continuous import ContinuousRecording, record_continuous
    from routelake.capture.engines.transformers.generate import GenerateRecording, record_generate
    from routelake.capture.recorder import Recorder
    from routelake.capture.request import Counters, Request
    from routelake.lake.write.writer_process import WriterProcess
    from routelake.models.moe import model_shape, ranks_slots

__all__ = [
    "ContinuousRecording",
    "Control",
    "Counters",
    "GenerateRecording",
    "Recorder",
    "Request",
    "WriterProcess",
    "control",
    "model_shape",
    "ranks_slots",
    "record_continuous",
    "record_generate",
]
