from typing import Any

import click

import specstop
from specstop import keywords
from specstop.cli import flags, printing


@flags.command("List the matrices that --matrix can ask for.", "matrices checkpoints/")
@click.argument("path", default=".")
@click.option("--all", is_flag=True, help="List the other 2-D tensors too.")
@flags.formats
@flags.shared(keywords.FileOptions)
def matrices(path: str, **options: Any) -> None:
    """List the name, shape, dtype, key and slice of each attention matrix in PATH."""
    from specstop.views import documents, spreadsheet, terminal

    output = printing.Output(options)
    listed = specstop.matrices(path, **printing.given(options))
    printing.warn(dict.fromkeys(f"Assumed: {m.assumed}." for m in listed if m.assumed))
    printing.warn([matrix.problem for matrix in listed if matrix.problem][:1])
    output.show(
        lambda: terminal.matrices(listed),
        lambda: documents.matrices(listed),
        lambda: spreadsheet.matrices(listed),
    )
