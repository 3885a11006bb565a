import pytest
from huggingface_hub.errors import EntryNotFoundError

from trl_ext import InputError
from trl_ext.data import hub_card


@pytest.mark.parametrize("file", ["README.md", ".huggingface.yaml"])
def test_a_card_may_name_only_its_own_files(file, tmp_path, monkeypatch):
    def download(_, name, **__):
        if name != file:
            raise EntryNotFoundError(name)
        return tmp_path / name

    def check(path):
        text = f"configs:\n- config_name: a\n  data_files:\n  - {{split: train, path: '{path}'}}\n"
        (tmp_path / file).write_text(f"---\n{text}---\n" if file == "README.md" else text, encoding="utf-8")
        hub_card.check_card("owner/name")

    monkeypatch.setattr(hub_card, "hf_hub_download", download)
    check("data/train-*")
    for outside in (tmp_path / "*.json", "a/../../b.json", "http://other.invalid/a.json"):
        with pytest.raises(InputError, match="outside the repository"):
            check(outside)
