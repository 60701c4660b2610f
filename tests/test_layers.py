import re
import tomllib

from tests.support import REPOSITORY_ROOT


def test_design_page_matches_the_import_contract():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    (contract,) = project["tool"]["importlinter"]["contracts"]
    section = (REPOSITORY_ROOT / "docs/design.md").read_text().split("## Layers")[1].split("##")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"]
