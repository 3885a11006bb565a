import base64
import io
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants
from PIL import Image

from tests.commands import write_jsonl
from tests.synthesis.documents import PAGES, picture, write_docx, write_pdf
from tests.synthesis.teaching import fields_of, make, teacher
from trl_ext import InputError
from trl_ext.synthesis.progress import Notes
from trl_ext.synthesis.sources.formats import readers
from trl_ext.synthesis.sources.passages import best_first, chunks


def test_each_row_keeps_its_file_page_and_passage(endpoint, tmp_path):
    (folder := tmp_path / "documents").mkdir()
    write_pdf(folder / "a.pdf")
    write_docx(folder / "b.docx")
    (folder / "c.md").write_text("# Pumps\r\n\r\nA café pump has two small seals.", encoding="utf-8-sig")
    (folder / "d.txt").write_text("Größere Pumpen haben vier oder fünf Dichtungen.", encoding="utf-16")
    (folder / "e.html").write_text(
        "<head><title>x</title></head><nav>Home</nav><script>x()</script><p>Oil &amp; <b>gre</b>ase\n differ.<p>"
        "Keep them apart.<table><tr><td>Oil<td>thin</table>",
        encoding="utf-8",
    )
    record, rows = make(endpoint, tmp_path, documents=[folder], stages=[])
    assert {(row["file"].rpartition("/")[2], row.get("page")): row["passage"] for row in rows} == {
        ("a.pdf", 1): PAGES[0],
        ("a.pdf", 2): PAGES[1],
        ("b.docx", None): f"{PAGES[0]}\n\nValve | 12 bar",
        ("c.md", None): "# Pumps\n\nA café pump has two small seals.",
        ("d.txt", None): "Größere Pumpen haben vier oder fünf Dichtungen.",
        ("e.html", None): "Oil & grease differ.\n\nKeep them apart.\n\nOil | thin",
    }
    assert not record["notes"]
    assert all(any(row["passage"] in request.text for request in endpoint.requests) for row in rows)


def test_files_that_cannot_be_read_are_named_and_the_rest_go_on(endpoint, tmp_path):
    (folder := tmp_path / "documents").mkdir()
    write_pdf(folder / "scan.pdf", [None])
    write_pdf(folder / "locked.pdf", password="x")
    whole = write_pdf(folder / "half.pdf", [PAGES[0], None]).read_bytes()
    (folder / "cut.pdf").write_bytes(whole[:200])
    (folder / "broken.docx").write_bytes(b"PK no")
    (folder / "empty.txt").touch()
    (folder / "slides.pptx").touch()
    record, rows = make(endpoint, tmp_path, documents=[folder], stages=[])
    causes = {"scan.pdf": "OCR", "locked.pdf": "encrypted", "half.pdf": "scans: 2", "cut.pdf": "damaged"}
    causes |= {"broken.docx": "damaged", "empty.txt": "no text", "slides.pptx": "only .pdf"}
    assert [
        name for name, cause in causes.items() if not any(name in note and cause in note for note in record["notes"])
    ] == []
    assert {row["passage"] for row in rows} == {PAGES[0]}
    (folder / "half.pdf").unlink()
    with pytest.raises(InputError, match="(?s)no text to draw on.*scan.pdf"):
        make(endpoint, tmp_path, documents=[folder], stages=[])


@pytest.mark.parametrize("seed", range(20))
def test_chunks_fit_overlap_and_lose_nothing(seed):
    rng = random.Random(seed)
    size = rng.randint(60, 300)
    overlap, gaps = rng.randint(20, size // 2 - 1), rng.choice([[" "], [" ", ". ", "\n", "\n\n"], [""], ["", "。"]])
    text = "".join(f"w{number}{rng.choice(gaps)}" for number in range(400)).strip()
    parts = list(chunks(text, size, overlap))
    spans = [(text.index(part), text.index(part) + len(part)) for part in parts]
    assert max(map(len, parts)) <= size and (spans[0][0], spans[-1][1]) == (0, len(text))
    assert all(0 < end - start <= overlap for (_, end), (start, _) in pairwise(spans))


@pytest.mark.parametrize(
    ("passages", "query"),
    [
        (["The sky is blue.", "Change the pump's oil.", "The grass is green."], "Questions on the PUMP"),
        (["今天天气很好。", "水泵每三百小时换油。", "他喜欢读书。"], "回答有关水泵的问题"),
        (["今日は晴れです。", "ポンプの油を交換します。", "本を読みます。"], "ポンプについて"),
        (["วันนี้อากาศดี", "เปลี่ยนน้ำมันเครื่องสูบ", "เขาชอบอ่านหนังสือ"], "น้ำมัน"),
    ],
)
def test_the_passage_on_the_task_ranks_first(passages, query):
    assert best_first(passages, query)[0] == 1


def test_only_the_best_passages_are_drawn_on(endpoint, tmp_path):
    options = {"documents": [write_pdf(tmp_path / "a.pdf")], "keywords": ["valve"], "max_passages": 1}
    _, rows = make(endpoint, tmp_path, **options, stages=[])
    assert {row["page"] for row in rows} == {2} and len({row["question"] for row in rows}) == 6


@pytest.mark.parametrize("way", ["plain", "self_instruct", "evol_instruct"])
def test_distillation_shows_the_examples_and_later_its_own_rows(endpoint, tmp_path, way):
    examples = write_jsonl(tmp_path / "examples.jsonl", [{"instruction": "What is 1 plus 1?", "output": "Two."}])
    _, rows = make(endpoint, tmp_path, distillation=way, examples=str(examples), rows=20, stages=[])
    asked = "".join(request.text for request in endpoint.requests)
    assert len(rows) == 20 and "Question: What is 1 plus 1?\nAnswer: Two." in asked
    assert any(row["question"] in asked for row in rows) == (way != "plain")
    assert ("to be harder" in asked) == (way == "evol_instruct")


def data_set(folder, licence, subject):
    folder.mkdir(parents=True)
    (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n", encoding="utf-8")
    write_jsonl(folder / "train.jsonl", [{"id": n, "b": f"{subject} {n}?", "a": str(n) * (n != 1)} for n in range(4)])
    return str(folder)


def librarian(request):
    if "question_column" in (fields := fields_of(request)):
        return json.dumps({"question_column": "b", "answer_column": "a"})
    return (
        json.dumps(dict.fromkeys(fields, 2 if "Poem" in request.text else 8))
        if "clarity" in fields
        else teacher(request)
    )


def test_data_sets_are_found_rated_and_rewritten_with_their_licence(endpoint, tmp_path, monkeypatch):
    names = [
        data_set(tmp_path / name, *rest)
        for name, *rest in (("x", "mit", "Sum"), ("y", "mit", "Poem"), ("z", "other", "Sum"))
    ]
    monkeypatch.setattr(HfApi, "list_datasets", lambda *_, **__: [SimpleNamespace(id=name) for name in names])
    endpoint.reply = librarian
    record, rows = make(endpoint, tmp_path, hub_search=["sums"], licences=["MIT"])
    assert [(row["dataset"], row["licence"], row["extra"]["original"]["question"]) for row in rows] == [
        (names[0], "mit", f"Sum {number}?") for number in (0, 2, 3)
    ]
    assert "fit is 2" in record["notes"][0] and "licence is other" in record["notes"][1]
    assert record["stages"][0]["dropped"] == {"the data set's row has no question or no answer": 1}
    assert "| mit |" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub that answers every request with `hub.status` and `hub.code`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(server.status)
            self.send_header("X-Error-Code", server.code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "error", "words"),
    [
        (429, "", OSError, "(?s)Cannot read the licence of a/b.*429"),
        (503, "", OSError, "(?s)Cannot read the licence of a/b.*503"),
        (404, "EntryNotFound", InputError, "its licence is unknown"),
        (404, "RepoNotFound", InputError, "no data set that the Hub opens"),
    ],
)
def test_a_licence_is_unknown_only_if_the_hub_has_none(endpoint, hub, tmp_path, status, code, error, words):
    hub.status, hub.code = status, code
    with pytest.raises(error, match=words):
        make(endpoint, tmp_path, hub_datasets=["a/b"], licences=["mit"])
    assert not endpoint.requests


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_the_teacher_sees_pictures_and_figures(endpoint, tmp_path, api):
    (folder := tmp_path / "pictures").mkdir()
    (turned := Image.Exif())[0x0112] = 6
    picture("blue").save(folder / "a.jpg", exif=turned)
    (folder / "b.png").write_text("no picture", encoding="utf-8")
    write_pdf(folder / "c.pdf", PAGES[:1], figure=True)
    record, rows = make(endpoint, tmp_path, images=[folder], rows=2, stages=[], teacher_api=api)
    parts = [request.body["messages"][0]["content"][0] for request in endpoint.requests]
    sent = [
        part["source"]["data"] if api == "anthropic" else part["image_url"]["url"].partition(",")[2] for part in parts
    ]
    assert {Image.open(io.BytesIO(base64.b64decode(data))).size for data in sent} == {(80, 96), (96, 80)}
    assert [(row.get("page"), row.get("passage")) for row in rows] == [(None, None), (1, PAGES[0])]
    assert Image.open(tmp_path / "out" / rows[1]["image"]).getpixel((5, 5)) == (255, 0, 0)
    assert "b.png" in record["notes"][0]


def test_a_file_of_passages_loses_its_control_codes_and_names_its_faults(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "\\u001b[32mOil\\u0000 it."}\n{"text": \n', encoding="utf-8")
    notes = Notes()
    assert [page.passage for page in readers(None)[".jsonl"](path, notes)] == ["Oil it."]
    assert "row 2" in notes[0] and "JSON" in notes[0]


@pytest.mark.parametrize(("suffix", "text"), [(".txt", "ъ"), (".html", "<p>ъ</p>"), (".jsonl", '{"text": "ъ"}')])
def test_a_document_is_read_in_the_encoding_given(suffix, text, tmp_path):
    (path := tmp_path / f"a{suffix}").write_bytes(text.encode("koi8-r"))
    assert [page.passage for page in readers("koi8-r")[suffix](path, None)] == ["ъ"]
