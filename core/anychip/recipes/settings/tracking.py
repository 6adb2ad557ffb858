"""Sends a run's settings, record and final status to MLflow, and fetches a record. The Trainer sends the metrics."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from anychip.errors import AnychipError, SettingError, describe, warn
from anychip.recipes.settings.record import FILE_NAME, Record, parse_record, without_secrets

_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_VALUE = 500
# MLflow would retry a wrong address for minutes.
_WHILE_CONNECTING = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def _mlflow() -> ModuleType:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    try:
        return import_module("mlflow")
    except ImportError as error:
        raise SettingError("MLflow is not installed. Install anychip's `mlflow` extra.") from error


@contextmanager
def _connecting(doing: str, address: str | None) -> Iterator[ModuleType]:
    mlflow = _mlflow()
    added = {name: value for name, value in _WHILE_CONNECTING.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield mlflow
    except AnychipError:
        raise
    except Exception as error:  # Each store has errors of its own.
        cause = f"Cannot {doing} in MLflow at {address or mlflow.get_tracking_uri()} ({describe(error)[:300]})."
        raise SettingError(f"{without_secrets(cause)} Check --mlflow-tracking-uri.") from None
    finally:
        for name in added:
            del os.environ[name]


def fetch_record(run_id: str, address: str | None) -> Record:
    with _connecting(f"read the run {run_id}", address) as mlflow, tempfile.TemporaryDirectory() as folder:
        file = mlflow.MlflowClient(address).download_artifacts(run_id, FILE_NAME, folder)
        return parse_record(json.loads(Path(file).read_bytes()), f"The MLflow run {run_id}")


class TrackedRun:
    """An MLflow run that is open from before the data is read until the model is saved. The Trainer joins it."""

    def __init__(self, record: Record, name: str, address: str | None, experiment: str | None, tags: dict[str, str]):
        self._record = record
        with _connecting("start a run", address) as mlflow:
            if address:
                mlflow.set_tracking_uri(address)
            if experiment := experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
                mlflow.set_experiment(experiment)
            record.mlflow_run_id = mlflow.start_run(run_name=name, tags=tags).info.run_id
        self._mlflow = mlflow
        with self._harmless():
            given = {name: value for name, value in record.to_dict()["settings"].items() if name in record.sources}
            # The Trainer's callback logs the plain names, and MLflow refuses a second value for one.
            mlflow.log_params({f"settings.{name}": str(value)[:_LONGEST_VALUE] for name, value in given.items()})
        self.send_record()

    def send_record(self) -> None:
        with self._harmless():
            self._mlflow.log_text(json.dumps(self._record.to_dict(), indent=2, default=str), FILE_NAME)

    def end(self, files: list[Path], error: BaseException | None) -> None:
        self.send_record()
        with self._harmless():
            if error is not None:
                self._mlflow.set_tag("anychip.error", without_secrets(describe(error))[:_LONGEST_VALUE])
            for file in files:
                self._mlflow.log_artifact(str(file))
        with self._harmless():
            self._mlflow.flush_async_logging()
        with self._harmless():
            self._mlflow.end_run(_STATUS[self._record.status])

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Turn a failure into a warning, so that a lost server neither ends the training nor hides another error."""
        try:
            yield
        except Exception as error:
            warn(f"MLflow did not take all of the run: {without_secrets(describe(error))}")
