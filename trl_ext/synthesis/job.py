"""What sources and stages work with: the models, and a way to process many rows at once."""

import base64
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import xxhash

from trl_ext.data.convert import write_rows
from trl_ext.data.messages import say
from trl_ext.generation.chat import Ask, Reply
from trl_ext.synthesis.calls import Caller, OutOfTokens
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.progress import Notes, Progress
from trl_ext.synthesis.replies import Fields, read_object, request_for, schema_of, whole_characters
from trl_ext.synthesis.sample import Drop, Sample

T = TypeVar("T")

WINDOW = 8  # rows in flight for each worker, so that one slow row does not leave the others idle
MAX_SEEDS, MAX_TRIES = 3, 10  # to get a readable reply: the seeds to try, and the calls in all
RETRY_TEMPERATURE = 0.7  # for a greedy request, whose unreadable reply would otherwise come again
UNREADABLE = "the teacher's reply cannot be read"


class _Unreadable(Drop):
    def __init__(self, reply: str) -> None:
        super().__init__(UNREADABLE)
        self.reply = reply


@dataclass
class _Request:
    draw: int
    seeds_used: int = 0
    bad: list[Reply] = field(default_factory=list)
    result: Any = None


class Job:
    """What a stage is given beside its sample. A user's stage may use `config`, `write` and `write_many`."""

    def __init__(
        self, config: SynthConfig, callers: dict[str, Caller], progress: Progress, dropped: IO[str], notes: Notes
    ) -> None:
        self.config, self.progress, self.is_out_of_tokens = config, progress, False
        self._callers, self._dropped, self._notes = callers, dropped, notes
        self._main_thread, self._thread_state = threading.get_ident(), threading.local()

    def write(self, prompt: str, fields: Fields, temperature: float = 0.0, draw: int = 0, **options: Any) -> Any:
        """Have the teacher fill in `fields`, as `{"verdict": bool}`. Raises `Drop` if no reply can be read.

        Args:
            fields: Each is `str`, `bool`, `int`, `list` (of texts), or a tuple of the texts allowed.
            draw: Another number gives another reply to the same prompt.
            options: `image`, the path of a sample's image, to show with the prompt.
        """
        (found,) = self.write_many(prompt, fields, temperature, [draw], **options)
        if found is None:
            raise _Unreadable(self._thread_state.last_unread)
        return found

    def write_many(
        self,
        prompt: str,
        fields: Fields,
        temperature: float,
        draws: Iterable[int],
        image: str | None = None,
        role: str = "teacher",
    ) -> list[Any]:
        """Like `write`, for several draws at once. A draw whose reply cannot be read gives `None`."""
        asked = self._ask(f"{prompt}\n\n{request_for(fields)}", image, temperature, schema_of(fields))
        return self._complete(role, asked, draws, lambda reply: read_object(reply.text, fields), MAX_SEEDS)

    def student_answers(self, prompt: str, image: str | None, temperature: float, count: int) -> list[Reply]:
        def read(reply: Reply) -> Reply | None:
            is_broken_off = reply.is_cut and not self._is_the_models_fault("student", reply)
            return None if is_broken_off or reply.refusal else Reply(whole_characters(reply.text), reply.is_cut)

        replies = self._complete("student", self._ask(prompt, image, temperature, None), range(count), read, 1)
        if None in replies:
            raise Drop("the student cannot be asked this")
        return replies

    def map(
        self, stage: int, work: Callable[[T], Sample], items: Iterable[T], at_once: bool = True
    ) -> Iterator[Sample]:
        """The samples that `work` does not drop, in the order of `items` however they finish."""

        def in_thread(item: T) -> Sample:
            self._thread_state.stage = stage
            return work(item)

        if not at_once:
            for item in items:
                yield from self._settle(stage, item, work, item)
            return
        pool, pending = ThreadPoolExecutor(2 * self.config.workers), deque[tuple[T, Future[Sample]]]()
        try:
            for item in items:
                if self.is_out_of_tokens and not stage:
                    break
                pending.append((item, pool.submit(in_thread, item)))
                while pending and (len(pending) >= WINDOW * self.config.workers or pending[0][1].done()):
                    first, future = pending.popleft()
                    yield from self._settle(stage, first, self._result, future)
            for item, future in pending:
                yield from self._settle(stage, item, self._result, future)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _settle(self, stage: int, item: Any, work: Callable[[Any], Sample], argument: Any) -> Iterator[Sample]:
        tally = self.progress.stages[stage]
        try:
            sample = work(argument)
        except OutOfTokens:  # rows that are further on may still get through on saved calls
            self.is_out_of_tokens = True
        except Drop as drop:
            tally.dropped[str(drop)] = tally.dropped.get(str(drop), 0) + 1
            row = item.known() if isinstance(item, Sample) else {}
            if isinstance(drop, _Unreadable):
                row["reply"] = drop.reply
            write_rows(self._dropped, [{"stage": tally.name, "reason": str(drop)} | row])
        else:
            tally.kept += 1
            yield sample
        self.progress.tick()

    def _result(self, future: Future[T]) -> T:
        """Wait for `future`. The run's own thread serves the local models' batches meanwhile."""
        while threading.get_ident() == self._main_thread and not future.done():
            if not any(caller.serve_batch() for caller in self._callers.values()):
                wait([future], 0.05)
            self.progress.tick()
        return future.result()

    def _ask(self, text: str, image: str | None, temperature: float, schema: Any) -> Callable[[_Request], Ask]:
        content: Any = text
        if image:
            data = base64.b64encode((Path(self.config.output_dir).expanduser() / image).read_bytes()).decode()
            url = f"data:image/{Path(image).suffix[1:]};base64,{data}"
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]

        def ask(request: _Request) -> Ask:
            # The seed comes from the prompt and not the row's number, so saved calls survive a change of rows.
            seed = xxhash.xxh32_intdigest(ascii((self.config.seed, text, request.draw, request.seeds_used)).encode())
            sampling_temperature = temperature or (RETRY_TEMPERATURE if request.seeds_used else 0.0)
            return Ask([say("user", content)], sampling_temperature, self.config.max_tokens, seed // 2, schema)

        return ask

    def _complete(
        self, role: str, ask: Callable[[_Request], Ask], draws: Iterable[int], read: Callable[[Reply], Any], seeds: int
    ) -> list[Any]:
        """For each draw, what `read` makes of its reply, or `None` if no reply can be read with up to `seeds` seeds.

        A reply that may have been damaged in transit is requested again with the same seed, so that network faults
        change no row.
        """
        caller = self._callers[role]
        priority = getattr(self._thread_state, "stage", 0)  # later stages go first, so that rows finish
        unread = requests = list(map(_Request, draws))
        while unread:
            futures = [caller.submit(ask(request), len(request.bad), priority) for request in unread]
            for request, reply in zip(unread, map(self._result, futures), strict=True):
                if (result := read(reply)) is not None:
                    request.result = result
                    continue
                self.progress.count(unreadable_replies=1)
                if reply.refusal and not any(note.startswith(f"The {role} left") for note in self._notes):
                    self._notes.add(f"The {role} left one request or more unanswered. The first: {reply.refusal}")
                request.bad.append(reply)
                self._thread_state.last_unread = whole_characters(reply.refusal or reply.text)
                keeps_coming = [earlier.text for earlier in request.bad[-4:]] == [reply.text] * 4
                if reply.refusal:
                    request.seeds_used += seeds  # give up: another seed would be refused too
                elif keeps_coming or self._is_the_models_fault(role, reply):
                    request.seeds_used += 1
            unread = [
                request
                for request in unread
                if request.result is None and request.seeds_used < seeds and len(request.bad) < MAX_TRIES
            ]
        return [request.result for request in requests]

    def _is_the_models_fault(self, role: str, reply: Reply) -> bool:
        """Whether a bad reply is what the model wrote, as opposed to one damaged on its way from an endpoint."""
        return self._callers[role].is_local or reply.output_tokens >= self.config.max_tokens
