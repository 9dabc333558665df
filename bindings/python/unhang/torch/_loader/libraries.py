"""What a resume must know of Hugging Face `datasets` and WebDataset. It imports neither."""

from __future__ import annotations

from typing import Any

from . import survey


def _is(part: object, package: str, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(part).__mro__
    )


def _parts(dataset: Any, package: str, name: str) -> list[Any]:
    return [it for it in survey.parts({"": dataset}).values() if _is(it, package, name)]


def state_is_lossy(dataset: Any) -> bool:
    """The state of a `datasets` stream leaves out the samples in its shuffle buffer."""
    return bool(_parts(dataset, "datasets", "BufferShuffledExamplesIterable"))


def state_is_only_a_place(dataset: Any) -> bool:
    """Such a state has nothing for the next epoch, which it would only cut short."""
    return _is(dataset, "datasets", "IterableDataset")


def forget_loaded_state(dataset: Any) -> None:
    """A `datasets` stream would begin every later pass at the loaded place too."""
    for stream in _parts(dataset, "datasets", "IterableDataset"):
        stream.load_state_dict({})


def is_resampled(dataset: Any) -> bool:
    """WebDataset then draws shards with replacement, so no order of them loses a sample."""
    return any(
        _parts(dataset, "webdataset", it) for it in ("ResampledShards", "ResampledShardList")
    )


def shuffles_by_the_clock(dataset: Any) -> bool:
    """WebDataset's `shuffle` seeds itself from the time, unless it is given a seed."""
    return not is_resampled(dataset) and any(
        getattr(stage.f, "__name__", "") == "_shuffle"
        and len(stage.args) < 3
        and stage.kw.get("seed") is None
        and stage.kw.get("rng") is None
        for stage in _parts(dataset, "webdataset", "FilterFunction")
    )
