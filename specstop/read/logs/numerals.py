"""Cells that a spreadsheet has formatted. One that could be two numbers is refused."""

import re
from unicodedata import normalize

import numpy as np

from specstop.read.logs.table import Column

EMPTY = ("", "na", "n/a", "#n/a", "none", "null", "-", "–", "—")
GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:([.,])\d{3})(?:\1\d{3})*")


def read_cells(name: str, cells: list[tuple[int, str]], settled: bool, counts: bool) -> Column:
    """`settled` says that its other cells are plain numbers; `counts`, that it is steps."""
    texts = {
        line: re.sub(r"[\s']", "", normalize("NFKC", cell)).replace("−", "-")
        for line, cell in cells
    }
    texts = {line: text for line, text in texts.items() if text.lower() not in EMPTY}
    plain = [text for text in texts.values() if not GROUPED.fullmatch(text)]
    if counts:  # 1.000 among 500 and 1.500 is a thousand; among 2.000 and 3.000, who knows
        grouped = settled or any(text.isdecimal() or text[-3:] != "000" for text in texts.values())
        clear = grouped = grouped or all("." not in text for text in texts.values())
    else:
        grouped = any("." in text[-3:] or re.search(r"\.\d{4}|^0\.", text) for text in plain)
        clear = grouped or any("," in text for text in plain)
    values = []
    for line, text in texts.items():
        if (found := GROUPED.fullmatch(text)) and (counts or found[1] == ","):
            if not clear:
                raise ValueError(f"line {line}: {text!r} under {name} may be thousands or decimals")
            text = re.sub("[.,]", "", text) if grouped else text
        elif "," in text and "." in text:  # the last mark is the decimal one
            text = text.replace("," if text.rfind(".") > text.rfind(",") else ".", "")
        try:
            number = float(text.removesuffix("%").replace(",", "."))
        except ValueError:
            raise ValueError(f"line {line}: {text!r} under {name} is not a number") from None
        values.append(number / 100 if text.endswith("%") else number)
    return Column(np.array(list(texts), dtype=np.int64), np.array(values))
