import nbclient
import nbformat

from support import ROOT
from support.plugins import ON_THE_CPU

SETUP = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from support.tasks import CLASSIFY, collate
from transformers import TrainingArguments
from anychip import Trainer
"""
TRAIN = """
args = TrainingArguments("out", eval_strategy="epoch", num_train_epochs=2, logging_steps=1, report_to="none")
trainer = Trainer(CLASSIFY.model("bert"), args, collate, CLASSIFY.rows(24), CLASSIFY.rows(20))
trainer.train().training_loss
"""


def shown(cell, kind):
    return "".join(output.get("data", {}).get(kind, "") for output in cell.outputs)


def result(cell):
    return next(output.data["text/plain"] for output in cell.outputs if output.output_type == "execute_result")


def test_progress_is_shown_and_a_cell_can_be_run_again(monkeypatch):
    for name, value in {**ON_THE_CPU, "IPYTHONDIR": "ipython"}.items():
        monkeypatch.setenv(name, value)
    sources = [SETUP, TRAIN, TRAIN, "trainer.train().global_step", "trainer.evaluate()['eval_loss']", "trainer.plan"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3").execute()

    _, first, again, further, evaluation, plan = notebook.cells
    for cell in (first, again, further):
        html = shown(cell, "text/html")
        assert "<progress value='6' max='6'" in html
        assert "Validation Loss" in html
        assert html.count("<tr>") == 2  # One for each epoch.
    assert result(first) == result(again)
    assert float(result(evaluation)) > 0
    assert "rows per step" in result(plan)
