"""The Python examples run, the links lead somewhere, and the API reference is current."""

import dataclasses
import inspect
import re

import pytest
import torch

from accum_bench.data.collate import collate
from accum_bench.data.rows import Row
from accum_bench.suites.suite import BuiltinModel, load_suite
from accum_bench.workloads.transformer import Transformer
from docs import api_page
from tests import ROOT
from tests.support.trainers import new_accelerator_state

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("reports/README.md"),
]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in pattern.findall(page.read_text("utf-8"))
    ]


def parts_of_a_framework(model, optimizer, batch):
    lightning, transformers = map(pytest.importorskip, ("lightning", "transformers"))
    new_accelerator_state()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return model(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    rows = [{name: each[row] for name, each in batch.items()} for row in range(6)] * 20
    settings = {"learning_rate": 0.01, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    args = transformers.TrainingArguments(**settings, dataloader_pin_memory=False)
    loader = torch.utils.data.DataLoader(rows, 6)
    return {"args": args, "dataset": rows, "module": Module(), "loader": loader}


@pytest.mark.parametrize("code", blocks("python"))
def test_an_example_trains_a_model_or_passes_its_check(code, tmp_path, monkeypatch):
    model = Transformer(BuiltinModel(vocabulary=9, width=8, mlp_width=8, layers=1, heads=2))
    batch = collate([Row([1, 2, 3, 4], 1), Row([5, 6], 1), Row([7, 8, 1], 2)] * 2)
    before = model(**batch)["loss"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names = {"model": model, "optimizer": optimizer, "loader": [batch] * 20, "device": "cpu"}
    if "make_exact" in code:
        monkeypatch.chdir(tmp_path)
        names |= parts_of_a_framework(model, optimizer, batch)
    exec(code, names)
    model.cpu()
    assert names.get("verdict") or model(**batch)["loss"] < 0.9 * before


@pytest.mark.parametrize("content", blocks("toml"))
def test_an_example_suite_loads(tmp_path, content):
    (tmp_path / "suite.toml").write_text(content)
    assert load_suite(str(tmp_path / "suite.toml"), {}).sweep != load_suite("default", {}).sweep


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text("utf-8"))
    lost = [(to, at) for to, at in links if at not in anchors_of(page.parent / (to or page.name))]
    assert lost == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [
        each.name for each in ROOT.glob("docs/*.md") if f"(docs/{each.name}" not in readme
    ] == []


def test_the_api_reference_is_current():
    assert api_page.PAGE.read_text("utf-8") == api_page.page(), "Run `nox -s api`."


def public_objects():
    for module in api_page.MODULES:
        for name, value in api_page.public_names(module).items():
            for each_name, each in ({name: value} | api_page.methods_of(name, value)).items():
                yield pytest.param(each, id=each_name)


@pytest.mark.parametrize("value", list(public_objects()))
def test_a_docstring_gives_the_arguments_and_the_result(value):
    description, sections = api_page.sections_of(value)
    listed = sections.get("Attributes" if dataclasses.is_dataclass(value) else "Args")
    names = [name for each, _ in api_page.entries_of(listed) for name in each] if listed else []
    signature = inspect.signature(value)
    assert description
    assert sorted(names) == sorted(signature.parameters.keys() - {"self"})
    if inspect.isfunction(value):
        assert ("Returns" in sections) == (signature.return_annotation is not None)
