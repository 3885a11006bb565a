"""The ways in which rows give images and clips, and what is said about bad ones."""

import base64
import functools
import io
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
import soundfile
from PIL import Image

from tests.commands import write_jsonl
from tests.media.models import picture, tiny_multimodal, tone
from tests.text import assistant, user
from tests.training import build
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.convert import convert
from trl_ext.data.examples import Reader
from trl_ext.data.media_rows import row_media
from trl_ext.data.problems import BadRows

ASKED = {"prompt": "what", "completion": "blue"}


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def wav(array, sampling_rate):
    soundfile.write(file := io.BytesIO(), array, sampling_rate, format="WAV")
    return file.getvalue()


def media_in(data, **options):
    bad_rows = BadRows()
    rows = list(Reader("sft").read(load_dataset(data, **options), bad_rows))
    bad_rows.judge("data", len(rows) + bad_rows.count)
    return [row_media(row.values) for row in rows]


def with_part(part):
    return {"messages": [user([part, {"type": "text", "text": "what"}]), assistant("blue")]}


PNG = encoded(picture(0))
BASE64 = base64.b64encode(PNG).decode()


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"image": "pictures/a.png"},
        ASKED | {"images": ["pictures/a.png"]},
        ASKED | {"image": {"path": "pictures/a.png", "bytes": None}},
        ASKED | {"image_base64": BASE64},
        {"prompt": "what <image>", "completion": "blue", "image": "pictures/a.png"},
        with_part({"type": "image"}) | {"images": ["pictures/a.png"]},
        with_part({"type": "image", "image": "pictures/a.png"}),
        with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}),
    ],
)
def test_each_spelling_gives_the_image_and_survives_conversion(row, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.png").write_bytes(PNG)
    file = write_jsonl(tmp_path / "rows.jsonl", [row, {"messages": [user("a"), assistant("b")]}])
    convert(load_dataset(file), "sft", converted := tmp_path / "pictures/converted.jsonl", False)
    for (item,), none in map(media_in, (file, converted)):
        assert np.array_equal(item.load(), picture(0)) and none == []


def test_bytes_images_and_features_of_datasets_are_read_and_the_data_set_is_left_as_it_was(tmp_path):
    table = datasets.Dataset.from_list([ASKED | {"images": [picture(0)]}])
    table.to_parquet(tmp_path / "rows.parquet")
    for data in (table, table.to_iterable_dataset(), tmp_path / "rows.parquet", [ASKED | {"image": PNG}]):
        assert np.array_equal(media_in(data)[0][0].load(), picture(0))
    assert isinstance(table[0]["images"][0], Image.Image)


@pytest.mark.parametrize(("on_disk", "in_row"), [("\xe9.png", "e\u0301.png"), ("e\u0301.png", "\xe9.png")])
def test_a_file_is_found_by_either_spelling_of_an_accent(on_disk, in_row, tmp_path):
    (tmp_path / on_disk).write_bytes(PNG)
    ((item,),) = media_in(write_jsonl(tmp_path / "rows.jsonl", [ASKED | {"image": in_row}]))
    assert np.array_equal(item.load(), picture(0))


def test_an_image_is_turned_upright_and_put_on_white():
    (exif := Image.Exif())[0x0112] = 6
    cells = [encoded(picture(0), exif=exif), encoded(Image.new("RGBA", (2, 2)))]
    ((turned, clear),) = media_in([ASKED | {"images": cells}])
    assert np.array_equal(turned.load(), np.rot90(picture(0), -1)) and turned.shape == (16, 24)
    assert np.min(clear.load()) == 255


def test_audio_is_mixed_down_and_resampled():
    sound = tone(440, 0.5, 44100)
    stereo = wav(np.stack([sound["array"] * 1.5, sound["array"] * 0.5], 1), 44100)
    for (clip,) in media_in([ASKED | {"audio": sound}, ASKED | {"audio_base64": base64.b64encode(stereo).decode()}]):
        assert clip.load(16000)[200:-200] == pytest.approx(tone(440, 0.5)["array"][200:-200], abs=1e-3)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"image": "nowhere.png"}, r"image 1 \(nowhere.png\) is missing"),
        ({"images": [PNG, PNG[:200]]}, "image 2 is damaged"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0"}, "not in a known format"),
        ({"image": encoded(Image.new("1", (8000, 8000)))}, "over 50,000,000 pixels"),
        ({"image": "/dev/zero"}, "is not a file"),
        ({"image": "\ud800.png"}, "cannot spell"),
        ({"image": 7}, "is a number"),
        ({"image_base64": "not base64!"}, "not valid base64"),
        ({"audio": PNG}, "damaged or not in a known format"),
        ({"audio": {"array": [0.0, float("nan")], "sampling_rate": 8000}}, "not between -1 and 1"),
        ({"video": "a.mp4"}, "`video`, which is not supported"),
        ({"prompt": "<image> <image>", "image": PNG}, "a place for 2 image.*give 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named_by_its_row(cells, words):
    with pytest.raises(InputError, match=f"row 2: .*{words}"):
        media_in([ASKED | {"image": PNG}, ASKED | cells])


def test_a_clip_that_the_model_would_cut_is_refused(tmp_path):
    model, processor = tiny_multimodal("qwen_audio")
    with pytest.raises(InputError, match="row 1: audio 1 lasts 1.5 s, and the model hears 1 s"):
        build("SFT", tmp_path, (ASKED | {"audio": tone(200, 1.5)},), model, tokenizer=processor)


def test_a_file_that_changes_after_its_check_is_not_trained_on(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    ((item,),) = media_in([ASKED | {"image": str(path)}])
    path.write_bytes(encoded(picture(1)))
    with pytest.raises(InputError, match="has changed"):
        item.load()


def test_urls_are_fetched_only_when_allowed_and_only_once(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    (tmp_path / "a.png").write_bytes(PNG)
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        asked, rows = [], [ASKED | {"image": f"http://127.0.0.1:{server.server_port}/a.png"}] * 2
        with pytest.raises(InputError, match="allow_media_urls"):
            media_in(rows)
        assert asked == []
        assert np.array_equal(media_in(rows, allow_media_urls=True)[1][0].load(), picture(0)) and asked == ["/a.png"]
        server.shutdown()


def test_under_a_root_no_other_file_is_read(tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "a.png").write_bytes(PNG)
    (root / "link.png").symlink_to(tmp_path / "a.png")
    monkeypatch.setenv("TRL_EXT_MEDIA_ROOT", str(root))
    for name in ("../a.png", str(tmp_path / "a.png"), "link.png"):
        with pytest.raises(InputError, match="outside the workspace"):
            media_in(write_jsonl(root / "rows.jsonl", [ASKED | {"image": name}]))


def test_media_under_another_name_are_pointed_out(caplog):
    assert media_in([ASKED | {"photo": "a.JPG"}]) == [[]] and "--columns image=photo" in caplog.text
