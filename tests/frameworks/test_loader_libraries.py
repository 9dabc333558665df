"""The loader beside the stock one on Hugging Face's tokenizers and `datasets`, and WebDataset."""

import itertools
import json
import sys
import time

import pytest
import torch
from loader_support import nothing_is_left  # noqa: F401
from torch.utils import data

from unhang.torch import DataLoader

datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")
webdataset = pytest.importorskip("webdataset")

pytestmark = pytest.mark.filterwarnings(
    "error:.*(DataLoader's threads|read again)", "ignore:This (DataLoader will|process)"
)
KINDS = pytest.mark.parametrize("context", [None, "fork"], ids=["threads", "processes"])
WORDS = ["[PAD]", "[MASK]", "[UNK]", *"abcdefg"]
TEXTS = [" ".join(WORDS[3 + (row + at) % 7] for at in range(80)) for row in range(64)]


class Hesitant(transformers.PreTrainedTokenizerFast):
    """Lets another thread run between setting the options and encoding, as a busy machine does."""

    def set_truncation_and_padding(self, *args, **kwargs):
        super().set_truncation_and_padding(*args, **kwargs)
        time.sleep(0.001)


def make_tokenizer():
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]")
    native = tokenizers.Tokenizer(model)
    native.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Hesitant(tokenizer_object=native, pad_token="[PAD]", mask_token="[MASK]")


TOKENIZER = make_tokenizer()


def encode(rows):
    options = {"truncation": True, "padding": "max_length"}
    return {
        "long": TOKENIZER(rows["text"], max_length=64, **options)["input_ids"],
        "short": TOKENIZER(rows["text"], max_length=16, **options)["input_ids"],
        "alone": [TOKENIZER.encode(text, max_length=8, **options) for text in rows["text"]],
    }


@pytest.mark.parametrize("place", ["collate_fn", "with_transform", "streaming map"])
def test_threads_share_a_tokenizer_safely(place):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    dataset, collate = {
        "collate_fn": lambda: (TEXTS, lambda texts: encode({"text": texts})),
        "with_transform": lambda: (table.with_transform(encode), list),
        "streaming map": lambda: (
            table.to_iterable_dataset(4).map(encode, batched=True, batch_size=2),
            list,
        ),
    }[place]()
    options = {"batch_size": 2, "num_workers": 2, "collate_fn": collate}
    assert list(DataLoader(dataset, **options)) == list(data.DataLoader(dataset, **options))


def test_a_seeded_masking_collator_is_warned_of_on_threads_and_exact_on_processes():
    def make(kind, **options):
        collate = transformers.DataCollatorForLanguageModeling(TOKENIZER, seed=1)
        rows = [{"input_ids": [3 + (row + at) % 7 for at in range(40)]} for row in range(24)]
        return kind(rows, 2, num_workers=2, collate_fn=collate, **options)

    def masks(batches):
        return [batch["labels"].tolist() for batch in batches]

    with pytest.warns(UserWarning, match=r"collate_fn\.generator.*multiprocessing_context"):
        masks(make(DataLoader))
    expected = masks(make(data.DataLoader))
    loader, resumed = (make(DataLoader, multiprocessing_context="fork") for _ in "12")
    first = masks(itertools.islice(loader, 5))
    resumed.load_state_dict(loader.state_dict())
    assert first + masks(resumed) == expected


def stream():
    return datasets.Dataset.from_dict({"id": list(range(96))}).to_iterable_dataset(num_shards=8)


def by_node(dataset, ranks):
    return sys.modules["datasets.distributed"].split_dataset_by_node(dataset, 1, ranks)


STREAMS = {
    "plain": stream,
    "shuffled": lambda: stream().shuffle(seed=2, buffer_size=10),
    "shards by node": lambda: by_node(stream().shuffle(seed=2, buffer_size=10), 2),
    "samples by node": lambda: by_node(stream().map(dict), 3),
}


def train(loader, first_epoch=0, save=lambda done: None, shuffles=True):
    seen = []
    for epoch in range(first_epoch, 3):
        if shuffles:
            loader.dataset.set_epoch(epoch)
        for batch in loader:
            seen.append(batch)
            save(len(seen))
        save(len(seen))
    return seen


def assert_stock_batches_and_exact_resumes(make, context, shuffles, **options):
    options |= {"batch_size": 4, "collate_fn": list, "multiprocessing_context": context}
    expected = train(data.DataLoader(make(), **options), shuffles=shuffles)
    loader, states = DataLoader(make(), **options), []
    save = lambda done: states.append((done, json.dumps(loader.state_dict())))
    assert train(loader, save=save, shuffles=shuffles) == expected
    loader.close()
    third = len(states) // 3
    for done, state in (states[2], states[third - 1], states[third + 3]):
        resumed = DataLoader(make(), **options)
        resumed.load_state_dict(json.loads(state))
        assert train(resumed, resumed.epoch, shuffles=shuffles) == expected[done:]
        resumed.close()


@KINDS
@pytest.mark.parametrize("kind", STREAMS)
def test_streams_of_datasets(kind, context):
    pytest.importorskip("datasets.distributed")
    assert_stock_batches_and_exact_resumes(STREAMS[kind], context, True, num_workers=2)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["inline", "persistent"]
)
def test_a_loaded_place_cuts_no_later_epoch_short(options):
    assert_stock_batches_and_exact_resumes(stream, None, False, **options)


def test_a_streams_epoch_is_restored_and_a_lossy_resume_is_a_choice_with_a_warning():
    loader = DataLoader(STREAMS["shuffled"](), None)
    loader.dataset.set_epoch(5)
    batches = iter(loader)
    list(itertools.islice(batches, 22))
    exact, lossy = (DataLoader(STREAMS["shuffled"](), None, replay=it) for it in (None, False))
    exact.load_state_dict(loader.state_dict())
    lossy.load_state_dict(loader.state_dict())
    assert list(exact) == list(batches)
    with pytest.warns(UserWarning, match="leaves out its shuffle buffer"):
        assert len(list(lossy)) < 96 - 22


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=16, verbose=0) as writer:
        for number in range(64):
            writer.write({"__key__": f"{number:02}", "cls": number})
    return lambda **options: webdataset.WebDataset(
        f"{folder}/{{0..3}}.tar", shardshuffle=False, **options
    )


@KINDS
@pytest.mark.parametrize("shuffle", ["seed", "detshuffle"])
def test_a_seeded_webdataset(shards, shuffle, context):
    def make():
        if shuffle == "seed":
            return shards().shuffle(10, seed=3).decode().to_tuple("cls")
        return shards().compose(webdataset.detshuffle(10)).decode().to_tuple("cls")

    options = {"num_workers": 2, "persistent_workers": shuffle == "detshuffle"}
    assert_stock_batches_and_exact_resumes(make, context, False, **options)


@KINDS
def test_an_unseeded_webdataset_says_that_it_cannot_resume(shards, context):
    dataset = shards().shuffle(10).decode().to_tuple("cls")
    loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context=context)
    assert sorted(torch.cat([labels for (labels,) in loader]).tolist()) == list(range(64))
    next(iter(loader))
    with pytest.warns(UserWarning, match=r"cannot resume.*shuffle\(size, seed="):
        state = loader.state_dict()
    with pytest.raises(ValueError, match="dropped and repeated"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert len(list(loader)) == 15


def test_a_released_state_and_a_resampled_webdataset_still_resume(shards, monkeypatch):
    endless = DataLoader(shards(resampled=True).shuffle(10), None)
    next(iter(endless))
    endless.load_state_dict(endless.state_dict())
    assert len(list(itertools.islice(endless, 70))) == 70

    loader = DataLoader(shards().shuffle(10), None)
    next(iter(loader))
    with pytest.warns(UserWarning, match="cannot resume"):
        with monkeypatch.context() as patch:
            patch.setattr("unhang.torch._loader.state.VERSION", 1)
            state = loader.state_dict()
    with pytest.warns(UserWarning, match="drops and repeats samples"):
        loader.load_state_dict(state)
    assert len(list(loader)) == 63
