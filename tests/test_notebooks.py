import random

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, write_lines

SMALL = """
STEPS, FINE_TUNING_STEPS, START_FROM = 4, 2, None
MORE = ["model.layers=1", "model.width=16", "model.heads=2", "model.ffn=16", "batch.max_length=64", "batch.tokens=512"]
"""
# As if it were not installed. Transformers would import it otherwise.
WITHOUT_TORCH = """
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **named: None if name == "torch" else find_spec(name, *rest, **named)
"""
STILL_WITHOUT_TORCH = "assert 'torch' not in sys.modules"


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_runs_without_pytorch_and_shows_progress_bars(file, tmp_path):
    rng = random.Random(0)
    write_lines(
        tmp_path / "proteins.fasta", [f">p\n{''.join(rng.choices('ACDEFGHIKLMNPQRSTVWY', k=80))}" for _ in range(50)]
    )
    notebook = nbformat.read(file, 4)
    next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())).source += SMALL
    notebook.cells.insert(0, nbformat.v4.new_code_cell(WITHOUT_TORCH))
    notebook.cells.append(nbformat.v4.new_code_cell(STILL_WITHOUT_TORCH))
    client, shown = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}), []
    process = client.process_message
    client.process_message = lambda message, *rest: shown.append(str(message["content"])) or process(message, *rest)
    client.execute()
    assert not any("IProgress" in message for message in shown)
    if file.stem == "buckets_and_packing":
        assert sum("image/png" in message for message in shown) == 3
    else:
        assert any("<progress value=" in message and "Training" in message for message in shown)
    if file.stem == "t5":
        assert str(notebook.cells[-2].outputs).count("'prediction'") == 3
