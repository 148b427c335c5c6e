"""Reads what an inference engine's batch holds.

A reader runs on the engine's own thread in every step. It only looks at lists, dictionaries and shapes on the host, so
it never waits for the device, and it changes nothing.
"""

from __future__ import annotations

from typing import Any, Optional, Tuple

# The kind, the number of requests, and the number of tokens.
Batch = Tuple[str, Optional[int], Optional[int]]

PREFILL = "prefill"
MIXED = "mixed"
DECODE = "decode"
DUMMY: Batch = ("dummy", 0, 0)
UNKNOWN: Batch = ("unknown", None, None)


def kind_of(requests: int, prefill_requests: int) -> str:
    if not prefill_requests:
        return DECODE
    return PREFILL if prefill_requests >= requests else MIXED


def first_argument(arguments: Any, keywords: Any, name: str) -> Any:
    """Returns a method's first argument after `self`."""
    return arguments[1] if len(arguments) > 1 else keywords[name]


class BatchReader:
    """The reader for an engine whose batches are not known."""

    def __init__(self) -> None:
        # Whether the engine has requests that began in earlier batches. It is None if the batches do not show that.
        self.has_requests: bool | None = None

    def read(self, arguments: Any, keywords: Any) -> Batch | None:
        """Gets the call that begins a step. Returns None if the call only does housekeeping."""
        return UNKNOWN

    def read_result(self, batch: Batch, result: Any) -> Batch:
        """Gets the result of that call, and returns what is then known of the batch."""
        return batch

    def ends_step(self, result: Any) -> bool:
        """Whether this result shows that no finishing function will be called."""
        return False


class Vllm(BatchReader):
    """Reads a SchedulerOutput. A request is in prefill until it has produced a token, as in vLLM's own statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.unfinished: set[str] = set()

    def read(self, arguments: Any, keywords: Any) -> Batch | None:
        output = first_argument(arguments, keywords, "scheduler_output")
        scheduled = output.num_scheduled_tokens
        new_count = len(output.scheduled_new_reqs)
        self.unfinished.difference_update(output.finished_req_ids)
        self.has_requests = bool(self.unfinished) or len(scheduled) > new_count
        if not scheduled:
            return None
        self.unfinished.update(scheduled)
        prefill_requests = new_count + self.count_continued_prefills(output)
        return kind_of(len(scheduled), prefill_requests), len(scheduled), int(output.total_num_scheduled_tokens)

    @staticmethod
    def count_continued_prefills(output: Any) -> int:
        cached = output.scheduled_cached_reqs
        output_counts = getattr(cached, "num_output_tokens", None)
        if output_counts is not None:
            return int(output_counts.count(0))
        # Older releases do not say. There, a request decodes if it has one token besides its draft tokens.
        drafts = output.scheduled_spec_decode_tokens
        new = {request.req_id for request in output.scheduled_new_reqs}
        scheduled = output.num_scheduled_tokens.items()
        return sum(count > 1 + len(drafts.get(request, ())) for request, count in scheduled if request not in new)

    def ends_step(self, result: Any) -> bool:
        return result is not None


class Sglang(BatchReader):
    """Reads a ScheduleBatch."""

    def read(self, arguments: Any, keywords: Any) -> Batch | None:
        batch = first_argument(arguments, keywords, "batch")
        mode = batch.forward_mode.name
        requests = len(batch.reqs)
        if mode == "IDLE":
            return DUMMY
        if mode in ("DECODE", "TARGET_VERIFY"):
            return DECODE, requests, requests
        # A rank presents its decoding requests as an extension when another data-parallel rank has one.
        decoding = len(getattr(batch, "decoding_reqs", None) or ())
        kind = MIXED if mode == "MIXED" else kind_of(requests, requests - decoding)
        return kind, requests, int(batch.extend_num_tokens or 0) or None


class Mindie(BatchReader):
    """Reads an InputMetadata."""

    def read(self, arguments: Any, keywords: Any) -> Batch | None:
        metadata = first_argument(arguments, keywords, "input_metadata")
        if getattr(metadata, "is_dummy_batch", False):
            return DUMMY
        requests = int(metadata.batch_size)
        is_prefill = getattr(metadata, "batch_is_prefill", None)
        if is_prefill is None:
            kind = PREFILL if metadata.is_prefill else DECODE
        else:
            kind = kind_of(requests, sum(map(bool, is_prefill)))
        return kind, requests, requests if kind == DECODE else int(metadata.total_seq_num or 0) or None


class Transformers(BatchReader):
    """Reads the inputs that `prepare_inputs_for_generation` returns. Each row counts as a request."""

    is_first: bool | None = None

    def read(self, arguments: Any, keywords: Any) -> Batch | None:
        self.is_first = keywords.get("is_first_iteration")
        return UNKNOWN

    def read_result(self, batch: Batch, result: Any) -> Batch:
        for name in ("decoder_input_ids", "input_ids", "inputs_embeds"):
            if result.get(name) is not None:
                rows, columns = result[name].shape[:2]
                is_prefill = columns > 1 if self.is_first is None else self.is_first
                return PREFILL if is_prefill else DECODE, int(rows), int(rows * columns)
        return batch


READERS = {"vllm": Vllm, "sglang": Sglang, "mindie": Mindie, "transformers": Transformers}
