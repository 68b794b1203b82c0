"""The manual's examples run, with few updates and small networks."""

import dataclasses
import re
import shlex
import sys
from pathlib import Path

import pytest
from PIL import Image

from fastlife import config
from fastlife.cli import main, options
from fastlife.growth import rules
from fastlife.methods import METHODS
from fastlife.settings import declarations, usual_settings
from helpers import TINY, tasks, taught

pytestmark = pytest.mark.usefixtures("few_examples")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https:)([^)#]+)", re.sub(r"(?s)```.*?```", "", text)):
        assert (page.parent / link).exists(), link
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(rules.RULES, "brightness", rules.Never)  # an example adds it, and this takes it out again
    for name, method in METHODS.items():
        small = {**method.defaults, **TINY, "min_steps": 2, "max_steps": 2}
        monkeypatch.setitem(METHODS, name, dataclasses.replace(method, defaults=small))
    for name, task in zip(("june", "july"), tasks(), strict=False):
        for i, (pixels, label) in enumerate(zip(task.pixels[:60], task.labels, strict=False)):
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name / label / f"{i}.png")
    Image.fromarray(pixels).save("photo.jpg")
    if page.name == "deployment.md":
        taught(count=1).save("shop")

    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        elif language == "toml":
            Path("example.toml").write_text(code)
            assert config.checked(config.read_toml(Path("example.toml")), [*declarations(), config.Call])
        for line in re.findall(r"^fastlife .*", code, re.MULTILINE) if language == "sh" else []:
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit) as stop:
                main()
            assert not stop.value.code, line


def test_every_setting_is_documented():
    text = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in usual_settings() if f"`{name}`" not in text] == []
    assert [name for name in METHODS if name not in options.METHODS] == []
