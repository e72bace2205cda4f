"""A base has to be able to read the texts, and to write the answers."""

import random

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import pipelines
from registry import RegistryError
from registry.data.tables.fields import COLUMN_BREAK
from registry.tasks.cutting import with_shared_room
from registry.tasks.labelled import Labelled
from registry.tasks.readability import Vocabulary
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The vector used")
THAI = {"tax": ["ภาษี", "คลัง"], "farm": ["นา", "ควาย"], "army": ["ทหาร", "รบ"]}
THAI_FILLER = [first + second for first in "กขคงจฉชซ" for second in "มยลว"]


def thai(year, count=120):
    rng = random.Random(year)
    return [
        {"date": f"{year}-06-01", "text": " ".join(THAI[label] + rng.sample(THAI_FILLER, 4)), "label": label}
        for label in list(THAI) * (count // 3)
    ]


@pytest.fixture
def wide_encoder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *THAI_FILLER, *(w for own in THAI.values() for w in own)]
    folder = tiny.save_encoder("bert", tmp_path / "wide")
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def test_a_given_base_that_cannot_read_is_refused_and_nothing_is_kept(reg, encoder):
    with pytest.raises(RegistryError, match=r"cannot read 33% of the texts.*paraphrase-multilingual-MiniLM"):
        pipelines.train(tiny.topics(2020) + thai(2020), task="desk", base=encoder)
    assert reg.history() == []


def test_without_a_base_one_is_taken_that_can_read(reg, encoder, wide_encoder, monkeypatch, tvec):
    monkeypatch.setattr(Labelled, "default_base", str(encoder))
    monkeypatch.setattr(Labelled, "multilingual_base", str(wide_encoder))
    (version,) = pipelines.train(iter(thai(2020, 240)), task="desk", training=tiny.FAST)
    assert version.base_name == "wide"
    assert reg.resolve("desk").score(thai(2021)).accuracy > 90
    tiny.write_jsonl(reg._location.catalog.root.parent / "rows.jsonl", thai(2020))
    assert tvec("init", "project", "--data", "rows.jsonl", "--json").json["base"] == str(wide_encoder)


def test_a_later_batch_that_cannot_be_read_is_held(chain):
    rows = [row | {"label": "Left" if row["label"] == "tax" else "Right"} for row in thai(2016)]
    report = pipelines.update("side", rows)
    assert report.held == [2]
    assert "cannot read 100% of the texts" in str(report)


def test_answers_that_cannot_be_written_are_refused(reg, bases):
    rows = [row | {"summary": f"{row['summary']} żółć"} for row in tiny.corpus([2020])]
    with pytest.raises(RegistryError, match=r"cannot write 100% of the answers.* ż ó ł ć"):
        pipelines.train(rows, task="title", kind="summarization", base=bases["t5"])


def test_dropped_letters_count_as_unread_and_stripped_accents_do_not():
    assert Vocabulary(lambda text: text.replace("ą", "")).unread("Mąka, mak") == (1 / 7, "ą")
    assert Vocabulary(lambda text: text.lower().replace("ą", "a")).unread("Mąka, mak") == (0, "")


@given(st.lists(st.integers(1, 60), min_size=2, max_size=4), st.integers(8, 50))
def test_columns_fit_together_and_a_short_one_is_never_cut(lengths, room):
    text = COLUMN_BREAK.join(" ".join(["w"] * length) for length in lengths)
    kept = [len(line.split()) for line in with_shared_room(text, room, lambda part: len(part.split())).split("\n")]
    assert min(sum(lengths), room) - len(lengths) <= sum(kept) <= room
    assert all(own >= min(length, room // len(lengths) - 1) for own, length in zip(kept, lengths, strict=True))
