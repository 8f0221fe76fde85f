"""The README's and the card's figures are those of docs/benchmarks.md."""

import sys

import pytest

from helpers.support import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))

DOCUMENT = """
## KDA

| Forward, ms | gattn | fla | cuDNN | FlashKDA | MiB: gattn | fla |
|---|---|---|---|---|---|---|
| fast | 0.500 | 1,000 | failed | 2.00 | 1 | 1 |
| far ahead | 0.500 | 6.00 | | | 1 | 1 |
| alone | 0.500 | | failed | | 1 | 1 |

## Comba
"""


@pytest.mark.parametrize("page", ["README.md", "card.md"])
def test_the_pages_are_up_to_date(page):
    """If not, run `./run bench --reuse --write-docs`, or `headlines.write_pages()` from benchmarks/."""
    import headlines

    assert headlines.markdown((ROOT / "docs" / "benchmarks.md").read_text()) in (ROOT / page).read_text()


@pytest.mark.parametrize(
    ("row", "peer"),
    [("fast", ["2.00 (FlashKDA)", "4.0×"]), ("far ahead", ["6.00 (fla)", "12×"]), ("alone", ["not run", ""])],
)
def test_a_headline_is_against_the_fastest_peer_that_ran(row, peer, monkeypatch):
    import headlines

    headline = headlines.Headline("A call", "KDA", "Forward, ms", row, headlines.KDA_PEERS)
    monkeypatch.setattr(headlines, "HEADLINES", [headline])
    cells = [cell.strip() for cell in headlines.markdown(DOCUMENT).splitlines()[-1].split("|")[1:-1]]
    assert cells == ["A call", "0.500", *peer]
