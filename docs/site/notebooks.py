"""An MkDocs hook that makes a page of each notebook, with the outputs that are stored in it."""

import html
from collections.abc import Iterator
from pathlib import PurePosixPath

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbformat import NotebookNode
from rich.text import Text


def on_files(files: Files, config: MkDocsConfig) -> None:
    for file in [each for each in files if each.src_uri.endswith(".ipynb")]:
        if file.inclusion.is_included():
            path = PurePosixPath(file.src_uri)
            cells = nbformat.reads(file.content_string, as_version=4).cells
            first, *rest = (block for cell in cells for block in _blocks(cell))
            download = f'<p><a href="{path.name}" download>Download this notebook</a></p>'
            text = "\n\n".join([first, download, *rest])
            files.append(File.generated(config, str(path.with_suffix(".md")), content=text))


def _blocks(cell: NotebookNode) -> Iterator[str]:
    if cell.cell_type != "code":
        yield cell.source
        return
    yield f"```python\n{cell.source}\n```"
    for output in cell.outputs:
        yield f'<div class="output">{_shown(output)}</div>'


def _shown(output: NotebookNode) -> str:
    """As HTML. An error has no `text` or `data`, and so ends the build."""
    data = {"text/plain": output.text} if output.output_type == "stream" else output.data
    if "image/png" in data:
        png = "".join(data["image/png"].split())
        return f'<img alt="The figure that the code above draws" src="data:image/png;base64,{png}">'
    if "text/html" in data:
        return str(data["text/html"])
    return f"<pre>{html.escape(Text.from_ansi(data['text/plain']).plain)}</pre>"
