"""One worker's pass over an iterable dataset, from its beginning or from a saved place.

A pass that is resumed goes on with the samples that the trainer has not had, or says that it may
not. It runs on the worker, so errors and warnings come back as values.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from unhang._errors import describe
from unhang._native import Uncollected

from . import libraries, marks, survey
from .fetch import END, Failure, Pack
from .state import Share
from .worker import Worker

_STATE = "state between epochs"
UNREPEATED = (
    "cannot resume in mid-epoch: the dataset does not repeat the order that it gave before the "
    "save, so samples would be dropped and repeated. Give every shuffle a seed, as in WebDataset's "
    "shuffle(size, seed=...). To go on all the same, call load_state_dict(state, strict=False)"
)


@dataclasses.dataclass
class Plan:
    """What the readers of one pass have in common."""

    key: tuple[int, int]
    rank: int
    batch_size: int | None
    drop_last: bool
    replay: bool | None  # the loader's argument
    strict: bool
    workers_persist: bool
    # The dataset's state before one from between epochs was loaded into it, if one was.
    states_before: Sequence[Any]


class Read(NamedTuple):
    batch: Any  # or a Failure, or END
    taken: int
    mark: int | None
    state: Any = None  # the dataset's own, to go on from after this batch
    final_state: Any = None  # and at the end of the pass, for the next
    warning: str = ""


def is_stateful(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def state_between_epochs(dataset: Any) -> Any:
    if not is_stateful(dataset) or libraries.state_is_only_a_place(dataset):
        return None
    try:
        state = copy.deepcopy(dataset.state_dict())
    except Exception:  # some have a state only while they are iterated
        return None
    return {_STATE: state, "numbers": _numbers(dataset)}


def _numbers(dataset: Any) -> dict[str, int]:
    return {name: it for name, it in survey.attributes(dataset).items() if type(it) is int}


def load_between_epochs(dataset: Any, state: Any) -> list[Any]:
    """Gives the state that it has replaced, in a list that is empty if nothing was loaded."""
    if state is None or not is_stateful(dataset) or libraries.state_is_only_a_place(dataset):
        return []
    before = state_between_epochs(dataset)
    state, numbers = (state[_STATE], state["numbers"]) if _is_wrapped(state) else (state, {})
    unloaded = _numbers(dataset)
    dataset.load_state_dict(copy.deepcopy(state))  # it may keep and change it
    # A load that also notes where to start would begin the next epoch near the last one's end.
    for name, loaded in _numbers(dataset).items():
        if loaded != unloaded.get(name) and name in numbers:
            vars(dataset)[name] = numbers[name]
    return [before]


def _is_wrapped(state: Any) -> bool:
    return type(state) is dict and _STATE in state


class Reader:
    def __init__(
        self, worker: Worker, index: int, plan: Plan, pack: Pack, uncollected: Uncollected | None
    ) -> None:
        self.worker = worker
        self.abandoned = False
        self.replays = False
        # A process collates what it skips, as `collate_fn` may draw from its generators.
        self.collate_skipped: Callable[[Any], object] | None = None
        self._name = (plan.rank, index)
        self._plan = plan
        self._uncollected = uncollected
        self._pack = pack
        self._samples: Iterator[Any] = iter(())
        self._first: list[Any] = []
        self._taken = 0
        self._mark: int | None = 0
        self._goal: Share | None = None
        self._failure: Failure | None = None
        self._warning = ""
        self._stateful = is_stateful(worker.dataset)

    def open(self, share: Share) -> None:
        """Runs the dataset up to its first sample, which is where it shuffles."""
        dataset, plan = self.worker.dataset, self._plan
        self.worker.key = plan.key
        try:
            before = load_between_epochs(dataset, share.start.state) or plan.states_before
            if self._goes_by_state(share):
                dataset.load_state_dict(copy.deepcopy(share.state))  # it may keep and change it
                self._taken, self._mark = share.taken, share.mark
                self._begin()
                libraries.forget_loaded_state(dataset)
                return
            self._goal, self.replays = share, share.taken > 0
            self._begin()
            if before:
                self._begin_past_the_end(before[0])
        except BaseException as error:
            self._failure = self._failed(error, "the dataset")

    def _goes_by_state(self, share: Share) -> bool:
        if share.state is None or not self._stateful or self._plan.replay:
            return False
        if not libraries.state_is_lossy(self.worker.dataset):
            return True
        if self._plan.replay is False:
            self._warning = (
                "the dataset's own state leaves out its shuffle buffer, so this resume drops the "
                "samples that were in it: leave replay=False out, to read the stream again"
            )
        return self._plan.replay is False

    def _begin(self) -> None:
        self.worker.index, self.worker.generator = (*self._name, self._taken), None
        samples = iter(self.worker.dataset)
        if (first := next(samples, END)) is not END:
            self._samples, self._first = samples, [first]

    def _begin_past_the_end(self, state_before: Any) -> None:
        """A state from an epoch's end may say only that nothing is left. That was the last one."""
        libraries.forget_loaded_state(self.worker.dataset)
        if not self._first:
            self._begin()
        if not self._first and state_before is not None:
            load_between_epochs(self.worker.dataset, state_before)
            self._begin()

    def read(self) -> Read:
        self.catch_up()
        batch, state, has_ended = self._read()
        final = None
        if has_ended and self._plan.workers_persist:
            final = state_between_epochs(self.worker.dataset)
        warning, self._warning = self._warning, ""
        return Read(batch, self._taken, self._mark, state, final, warning)

    def _read(self) -> tuple[Any, Any, bool]:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            return failure, None, False
        culprit, plan = "the dataset", self._plan
        try:
            size = plan.batch_size or 1
            samples = self._take(size)
            is_short = len(samples) < size
            if not samples or self.abandoned or (plan.drop_last and is_short):
                return END, None, not self.abandoned
            # A dataset that has run out may have reset its state, for the next epoch.
            state = self._own_state() if self._stateful and not is_short else None
            culprit = "collate_fn, for the batch that ends"
            return self._pack(self.worker.collate, self._for_collate(samples)), state, is_short
        except BaseException as error:
            return self._failed(error, culprit), None, False

    def _own_state(self) -> Any:
        try:
            return copy.deepcopy(self.worker.dataset.state_dict())
        except Exception as error:
            self._warning = self.do_without_state(error)
            return None

    def do_without_state(self, error: Exception) -> str:
        """The stock loader never asks for it, so its failure costs no batch. Gives a warning."""
        self._stateful = False
        return (
            f"the dataset's state_dict() cannot be used ({describe(error)}), so a resume in "
            "mid-epoch will read the dataset again"
        )

    def _for_collate(self, samples: list[Any]) -> Any:
        self.worker.index, self.worker.generator = (*self._name, self._taken, "batch"), None
        return samples if self._plan.batch_size else samples[0]

    def catch_up(self) -> None:
        """Reads past the samples that were consumed before a resume."""
        goal, self._goal = self._goal, None
        if goal is None or self._failure is not None:
            return
        samples = []
        try:
            while self._taken < goal.taken and not self.abandoned:
                samples = self._take(min(self._plan.batch_size or 1, goal.taken - self._taken))
                if not samples and not self.abandoned:
                    raise ValueError(
                        f"the saved state is {goal.taken} samples into this worker's stream, "
                        f"which now has {self._taken}: resume with the same data, or leave the "
                        "loader's state out"
                    )
                if samples and self.collate_skipped is not None:
                    self.collate_skipped(self._for_collate(samples))
            if samples and self._plan.strict and not self.abandoned:
                self._check_replay(goal, samples[0])
        except BaseException as error:
            self._failure = self._failed(error, "the dataset")

    def _check_replay(self, goal: Share, sample: Any) -> None:
        differs = goal.mark not in (None, self._mark)
        differs = differs and not libraries.is_resampled(self.worker.dataset)
        if differs and marks.has_a_key(sample):
            raise ValueError(UNREPEATED)
        if differs:
            self._warning = (
                "the dataset was read again to resume, and did not give the samples that it gave "
                "before the save. If only a random transform differs, nothing is lost. If the "
                "order does, this epoch drops and repeats samples: give every shuffle a seed"
            )

    def _take(self, count: int) -> list[Any]:
        worker = self.worker
        samples: list[Any] = []
        while len(samples) < count and not self.abandoned:
            worker.index, worker.generator = (*self._name, self._taken), None
            sample = self._first.pop() if self._first else next(self._samples, END)
            if sample is END:
                self._samples = iter(())
                break
            samples.append(sample)
            if self._mark is not None:
                self._mark = marks.marked(self._mark, self._taken, sample)
            self._taken += 1
        return samples

    def _failed(self, error: BaseException, culprit: str) -> Failure:
        if self.worker.info is None and isinstance(error, KeyboardInterrupt):
            raise error
        where = f"by {culprit} at sample {self._taken} of worker {self._name[1]}"
        return Failure(error, where).noted(self._uncollected)
