"""The specs, commands and links in the docs and examples work."""

import re
import shlex
import shutil

import pytest

from tests.support.project import REPOSITORY_ROOT
from tunecli.display.dry_run import build_previews
from tunecli.spec.loader import load_experiments

PAGES = [*REPOSITORY_ROOT.glob("*.md"), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_commands(page):
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:^|\.venv/bin/)tunecli (.*?)( > \S+)?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


SPECS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(find_code_blocks(page, "yaml"))
    if re.search(r"^ {0,4}(run|command):", block, re.MULTILINE) and "runs-on" not in block
]


@pytest.mark.parametrize("spec", SPECS)
def test_docs_spec_is_valid(tmp_path, spec):
    (tmp_path / "spec.yaml").write_text(spec)
    assert build_previews(load_experiments([tmp_path / "spec.yaml"]))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(find_commands, PAGES)), ids=lambda page: page.name)
def test_docs_commands_run(project, page):
    shutil.copytree(REPOSITORY_ROOT / "experiments", project.path / "experiments")
    for words in find_commands(page):
        project.run_cli(*words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "directory", sorted(REPOSITORY_ROOT.glob("experiments/*/")), ids=lambda path: path.name
)
def test_example_passes_smoke_test(project, directory):
    specs = sorted(directory.glob("*.yaml"))
    experiments = project.run_cli_json("run", *specs, "--smoke")["experiments"]
    assert [list(run["counts"]) for run in experiments] == [["TERMINATED"]] * len(specs)


def test_quick_start_learns(project):
    outcome = project.run_cli_json(
        "run", REPOSITORY_ROOT / "experiments/cartpole/spec.yaml", "--set", "seed=0"
    )
    assert outcome["experiments"][0]["best"]["value"] >= 450


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (REPOSITORY_ROOT / "README.md").read_text()))
    assert listed == {page.name for page in REPOSITORY_ROOT.glob("docs/*.md")}
